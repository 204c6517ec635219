"""Robust Hadamard autoencoders (RHA): denoising and inpainting, trained only on corrupt pictures."""
