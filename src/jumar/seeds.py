"""Seeds derived from a name, so that no draw depends on the order of the others."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` alone. Stored runs rely on it never changing."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
