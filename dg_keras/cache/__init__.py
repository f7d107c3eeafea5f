"""The cache of what frozen networks compute. Start at `feeder.py`."""
