"""Merge two recordings of one broadcast, packet by packet."""
