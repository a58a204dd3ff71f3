from bisect import bisect_left
from collections import OrderedDict

import torch
from torch import Tensor

from jumar.packing.tree import common_prefix, sort_key
from jumar.types import Tokens


class PrefixCache:
    """Keys and values of earlier prompts and turns, so that a longer prompt computes only what is new."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in tokens
        self._entries: OrderedDict[bytes, tuple[Tokens, list[Tensor]]] = OrderedDict()  # least recently used first
        self._sorted: list[bytes] = []
        self._size = 0

    def longest(self, tokens: Tokens) -> tuple[int, list[Tensor]]:
        """How many leading tokens are held, and the pieces of an entry that begins with them."""
        place = bisect_left(self._sorted, sort_key(tokens))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        length, key = max(((common_prefix(self._entries[key][0], tokens), key) for key in neighbours), default=(0, b""))
        if not length:
            return 0, []
        self._entries.move_to_end(key)
        return length, self._entries[key][1]

    def add(self, tokens: Tokens, pieces: list[Tensor]) -> None:
        key = sort_key(tokens)
        place = bisect_left(self._sorted, key)
        if place < len(self._sorted) and self._sorted[place].startswith(key):
            return
        self._sorted.insert(place, key)
        self._entries[key] = tokens, pieces
        self._size += len(tokens)
        if place and key.startswith(self._sorted[place - 1]):
            self._remove(self._sorted[place - 1])
        while self._size > self.capacity:
            self._remove(next(iter(self._entries)))

    def _remove(self, key: bytes) -> None:
        self._size -= len(self._entries.pop(key)[0])
        del self._sorted[bisect_left(self._sorted, key)]


def span_of(pieces: list[Tensor], start: int, stop: int) -> Tensor:
    """Tokens `start` to `stop` of the pieces laid end to end."""
    parts = []
    for piece in pieces:
        parts.append(piece[:, :, max(start, 0) : max(stop, 0)])
        start, stop = start - piece.shape[2], stop - piece.shape[2]
    return torch.cat(parts, dim=2)
