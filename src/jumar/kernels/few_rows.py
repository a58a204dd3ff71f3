"""A CPU's product of a few rows with a weight, as in decoding, where reading the weight is most of the time.

MKL copies a large product's weight before it multiplies. It reads a small one's where it lies. So the weight is cut
into small ones, each with one row from each of 16 stretches. A batch of them then reads every stretch in order, which
the prefetcher can follow.

The method follows from the sizes and from torch's build, never from a timing, so a machine's numbers repeat.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_STRETCHES = 16
_MOST_ROWS = 64
_MOST_ROWS_FIRST = 12  # more rows fill a vector register, and are quicker as the second factor
_HAS_MKL = torch.backends.mkl.is_available()  # without it, a batch is a loop of calls


def suits(rows: int, weight: Tensor) -> bool:
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return _HAS_MKL and is_plain and 0 < rows <= _MOST_ROWS and len(weight) % _STRETCHES == 0


def empty_input(rows: int, width: int) -> Tensor:
    """[rows, width], in the order in which `FewRows` reads it."""
    if rows <= _MOST_ROWS_FIRST:
        return torch.empty(rows, width, dtype=torch.float32)
    return torch.empty(width, rows, dtype=torch.float32).T


def by_stretch(x: Tensor) -> Tensor:
    """A view in the shape of a `FewRows.result`."""
    return x.unflatten(-1, (_STRETCHES, -1))


class FewRows:
    """Multiplies what `x` holds at the time by weights of one height. Each product replaces `result`."""

    def __init__(self, x: Tensor, height: int) -> None:
        rows, parts = len(x), height // _STRETCHES
        self._rows_first = rows <= _MOST_ROWS_FIRST
        self._x = (x if self._rows_first else x.T).expand(parts, -1, -1)
        self._out = x.new_empty((parts, rows, _STRETCHES) if self._rows_first else (parts, _STRETCHES, rows))
        self.result = self._out.permute((1, 2, 0) if self._rows_first else (2, 1, 0))

    def times(self, weight: Tensor) -> Callable[[], Tensor]:
        """The call that makes this product."""
        parts = weight.view(_STRETCHES, -1, weight.shape[1]).transpose(0, 1)
        factors = (self._x, parts.mT) if self._rows_first else (parts, self._x)
        return partial(torch.bmm, *factors, out=self._out)


def few_rows_linear(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    product = FewRows(empty_input(*rows.shape).copy_(rows), len(weight))
    product.times(weight)()
    return product.result.contiguous().view(*x.shape[:-1], -1)
