"""Estimation of missing audio samples. It works on arrays, and knows nothing of codecs."""
