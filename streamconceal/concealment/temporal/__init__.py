"""Temporal concealment: lost regions are estimated from earlier and later pictures."""
