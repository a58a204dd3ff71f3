"""Turns a response into a number, or into an error: never into a silent 0."""
