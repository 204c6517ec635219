"""Demultiplexing of input bytes into elementary stream fragments and loss events."""
