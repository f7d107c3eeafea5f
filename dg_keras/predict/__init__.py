"""A finished run at work: predicting, scoring and exporting."""


# SEAM Whether an image is like those that a run trained on.
