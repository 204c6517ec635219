"""Low-level access to FFmpeg's packets and frame buffers."""
