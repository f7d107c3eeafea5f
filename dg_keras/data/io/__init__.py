"""Reading files and folders: text, YAML, images and archives."""
