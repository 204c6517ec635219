"""Live sources: UDP sockets, stdin and RTSP."""
