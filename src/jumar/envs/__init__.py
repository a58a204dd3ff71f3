"""Worlds that a model acts in, in text. One lives for one episode, and knows nothing of tokens."""
