"""Writing a run's model as a SavedModel, ONNX or LiteRT file. Start at `exporting.py`."""
