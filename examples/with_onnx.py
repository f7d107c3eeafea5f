"""Run an exported ONNX file on photos, without TensorFlow. It needs photos.py beside it.

python examples/with_onnx.py MODEL PHOTO...
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as the library loads.
import onnxruntime
from photos import report

onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name for output in session.get_outputs()]
report(lambda x: dict(zip(names, session.run(names, {"images": x}), strict=True)), *sys.argv[1:])
