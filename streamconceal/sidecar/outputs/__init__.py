"""Outputs: a broadcast-compliant transport stream, or raw frames for a downstream transcoder."""
