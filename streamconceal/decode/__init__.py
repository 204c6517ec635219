"""Decoding with in-loop repair: loss detection, damage propagation and frame reordering."""
