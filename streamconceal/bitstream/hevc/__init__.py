"""HEVC (ITU-T H.265). Section numbers refer to that standard."""
