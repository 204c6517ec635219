"""Many channels under one supervisor."""
