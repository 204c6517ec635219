"""File inspection and repair: coordination, tasks and outputs."""
