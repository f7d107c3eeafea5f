"""KerasCV's detectors as networks. Only `families.py` imports KerasCV itself."""
