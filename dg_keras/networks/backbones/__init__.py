"""Backbones: layers from RGB images to features, which `catalogue.py` makes by name."""
