"""The built-in sampler. Keys and values are stored as [layers, 2, tokens, heads, head size]."""
