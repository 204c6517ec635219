"""Support modules of benchmarks/speed.py."""
