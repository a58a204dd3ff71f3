"""Sampling in processes apart from the trainer. A station is one such process, with one engine in it."""
