"""From a finished run and a user's images to answers. Start at `predicting.py`."""
