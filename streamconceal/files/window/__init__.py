"""Repair of a window of a live transport stream, with the stages of file repair."""
