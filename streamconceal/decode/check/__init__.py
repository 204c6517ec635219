"""The integrity check, which decodes every picture of a video to find corruption that no header shows."""
