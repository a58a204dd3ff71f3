"""Plays episodes, and turns them into batches."""
