"""MPEG-TS multiplexing and remultiplexing."""
