"""RTP reception (RFC 3550) and its payload formats."""
