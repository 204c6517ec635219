"""Video encoding and raw video output."""
