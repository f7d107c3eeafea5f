"""`assess`: judging a finished run at a new site, and correcting its figures by hand checks."""
