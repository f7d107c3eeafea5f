"""Run an exported LiteRT file on photos, without TensorFlow. It needs photos.py beside it.

python examples/with_litert.py MODEL PHOTO...
"""

import sys

from ai_edge_litert.interpreter import Interpreter
from photos import report

model = Interpreter(sys.argv[1], num_threads=4).get_signature_runner()
report(lambda x: model(images=x), *sys.argv[1:])
