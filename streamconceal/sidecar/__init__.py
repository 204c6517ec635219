"""The sidecar, a long-running process that repairs a live stream."""
