"""Detectors: FCOS, Faster R-CNN, and an adapter for KerasCV's. `catalogue.py` names them."""
