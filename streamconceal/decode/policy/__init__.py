"""Estimates the error of repaired frames, and substitutes other frames for those that are severely wrong."""
