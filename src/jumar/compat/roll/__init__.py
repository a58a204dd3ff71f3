"""ROLL's configs."""
