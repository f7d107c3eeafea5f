"""`assess`: whether to trust a finished run at a new site, and what hand checks make of it."""
