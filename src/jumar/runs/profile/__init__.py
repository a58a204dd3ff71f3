"""Reads what profilers record, and says where the time went."""
