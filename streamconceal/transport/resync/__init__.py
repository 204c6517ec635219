"""Resynchronization in damaged MP4 and Matroska files, which yields a `ContainerView`."""
