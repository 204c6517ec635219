"""Fuzzers for the parsers, and a campaign of damaged streams. docs/robustness.md describes their use."""
