"""HTML pages and pictures: the templates, drawing on images, and the one gallery."""
