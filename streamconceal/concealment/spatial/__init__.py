"""Spatial concealment: lost regions are estimated from the same picture."""
