"""VeOmni's configs."""
