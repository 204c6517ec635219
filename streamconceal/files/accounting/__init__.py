"""The check that an output accounts for all frames of its input. It reads the output back."""
