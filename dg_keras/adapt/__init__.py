"""`adapt`: a finished run becomes a better one for a new site, from a few labels."""
