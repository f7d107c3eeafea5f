"""Finding each image's domain and group."""
