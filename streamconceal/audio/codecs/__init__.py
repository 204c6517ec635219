"""Encoders for the frames that replace lost ones."""
