"""A finished run becomes a better one for a new site, from a few labels or from none."""

from dg_keras.adapt.adapting import adapt

__all__ = ["adapt"]
