"""Tests that pin the version 1 formats against the stored files in v1/. Never regenerate those files."""
