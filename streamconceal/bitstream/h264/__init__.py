"""H.264 (ITU-T H.264). Section numbers refer to that standard."""
