"""Token sequences merged into one row in which each distinct prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jumar.types import Tokens

Rows = NDArray[np.int64]


def sort_key(tokens: Tokens) -> bytes:
    """Orders sequences so that those with a common prefix are neighbours, and a prefix comes first."""
    return tokens.astype(">u4").tobytes()


def common_prefix(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class PrefixTree:
    """Laid out as chains, one for each leaf: a chain's own tokens follow one another in the row."""

    tokens: Tokens
    positions: Rows
    paths: list[Rows]  # for each sequence, the row of each of its tokens
    chain_lengths: list[int]
    chain_paths: list[Rows]  # from the root to each chain's leaf

    def __len__(self) -> int:
        return len(self.tokens)


def build_tree(sequences: Sequence[Tokens], share: bool = True) -> PrefixTree:
    order = sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i])) if share else range(len(sequences))
    paths: dict[int, Rows] = {}
    tokens, positions = [], []
    chain_lengths: list[int] = []
    chain_paths: list[Rows] = []
    previous, path, size = sequences[0][:0], np.empty(0, np.int64), 0
    for index in order:
        sequence = sequences[index]
        shared = common_prefix(previous, sequence) if share else 0
        own = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + own)])
        if shared and shared == len(previous):
            chain_lengths[-1] += own
            chain_paths[-1] = path
        else:
            chain_lengths.append(own)
            chain_paths.append(path)
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        previous, size = sequence, size + own
    in_order = [paths[index] for index in range(len(sequences))]
    return PrefixTree(np.concatenate(tokens), np.concatenate(positions), in_order, chain_lengths, chain_paths)
