"""Codec-specific splicing of re-encoded spans."""
