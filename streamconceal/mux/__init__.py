"""MPEG-TS, MP4 and Matroska output."""
