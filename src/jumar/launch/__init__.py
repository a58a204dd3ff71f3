"""Decides where ranks run."""
