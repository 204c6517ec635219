"""AE-P: per-pixel prediction from templates, corrected with similar samples from the same picture."""
