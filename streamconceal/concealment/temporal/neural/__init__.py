"""Temporal concealment as one torch network, for GPUs."""
