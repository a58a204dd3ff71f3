"""Holds a recipe's numbers against a plain reference."""
