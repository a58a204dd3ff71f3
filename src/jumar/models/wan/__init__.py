"""Wan2.1, the video diffusion model, on diffusers' classes."""
