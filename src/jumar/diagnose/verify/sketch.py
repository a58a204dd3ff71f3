"""Sums with random signs. They keep the distance between two tensors, in a few numbers, on any machine."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float32]

SIZE = 509  # a prime, so that no weight's rows or columns line up with it
TOKEN_SIZE = 4


def sketch(tensor: Tensor) -> Array:
    """Every element counts, and the norm is kept to within a few percent. A small tensor is kept as it is."""
    flat = tensor.detach().cpu().float().flatten()
    if len(flat) <= SIZE:
        return flat.numpy().copy()
    rows, rest = divmod(len(flat), SIZE)
    sums = _signs(rows) @ flat[: rows * SIZE].view(rows, SIZE)
    sums[:rest] += flat[rows * SIZE :]
    return sums.numpy()


def token_sketches(rows: Tensor) -> Array:
    """[tokens, width] to [tokens, 1 + TOKEN_SIZE]: each token's norm, and then its sketch."""
    rows = rows.detach().float()
    directions = _signs(rows.shape[1] * TOKEN_SIZE).view(-1, TOKEN_SIZE).to(rows.device) / TOKEN_SIZE**0.5
    return torch.cat([torch.linalg.vector_norm(rows, dim=1, keepdim=True), rows @ directions], dim=1).cpu().numpy()


def norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


@cache
def _signs(count: int) -> Tensor:
    # RandomState's stream is frozen across NumPy's versions, which stored records rely on.
    return torch.from_numpy(np.random.RandomState(count).randint(2, size=count).astype(np.float32) * 2 - 1)
