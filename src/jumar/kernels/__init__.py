"""One operator a file: its reference, and faster twins for particular devices."""
