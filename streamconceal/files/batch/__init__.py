"""Batch repair: file discovery, receipts for resuming, and per-file outcomes."""
