"""The run as one page: what goes on it, and the page itself."""
