"""From image files to batches, in TensorFlow operations."""
