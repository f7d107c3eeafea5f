"""A finished run meets the images of a new site."""
