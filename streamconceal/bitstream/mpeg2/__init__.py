"""MPEG-2 video (ITU-T H.262). Section numbers refer to that standard."""
