"""From a config to a finished run. Start at `trainer.py`."""
