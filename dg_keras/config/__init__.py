"""A run's config: its keys, the presets, the table of methods, and users' own code."""
