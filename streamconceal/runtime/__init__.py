"""Runtime support: worker pools, child processes, signals, logging and metrics."""
