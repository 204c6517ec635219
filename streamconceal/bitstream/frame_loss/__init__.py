"""Inference of lost frames from frame numbers, POCs and timestamps."""
