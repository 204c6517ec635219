"""Concealment and denoising of still images."""
