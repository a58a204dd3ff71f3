"""Prefix trees, and the micro-batches made of them."""
