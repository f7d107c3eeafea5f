"""One file that runs without TensorFlow, checked against its run, and the JSON beside it."""
