"""Scores of predictions, by domain and by class, with intervals. None needs TensorFlow."""
