"""The typed recipe. Imports no torch."""
