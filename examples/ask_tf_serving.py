"""Ask TensorFlow Serving on this machine for a photo's count.

python examples/ask_tf_serving.py PHOTO
"""

import base64
import json
import sys
from pathlib import Path
from urllib.request import urlopen

URL = "http://localhost:8501/v1/models/heads:predict"
photo = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
with urlopen(URL, json.dumps({"instances": [{"b64": photo}]}).encode()) as reply:
    print(json.load(reply)["predictions"][0]["count"])
