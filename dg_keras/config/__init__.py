"""A run's config, presets, and the settings of algorithms and detectors."""
