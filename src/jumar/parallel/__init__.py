"""How the ranks divide the work."""
