"""MP4 and Matroska output through FFmpeg's muxers."""
