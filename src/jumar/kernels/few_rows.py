"""A CPU's product of a few rows with a weight, as in decoding, where reading the weight is most of the time.

MKL copies a large product's weight before it multiplies. It reads a small one's where it lies. So the weight is cut
into small ones, each with one row from each of 16 stretches. A batch of them then reads every stretch in order, which
the prefetcher can follow. oneDNN never copies its first factor, so it takes the weight whole, in that place.

The method follows from the sizes and from the CPU's kind, never from a timing, so a machine's numbers repeat.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from jumar.devices import onednn
from jumar.kernels.matmul import matmul

_STRETCHES = 16
_MOST_ROWS = 64
_HAS_MKL = torch.backends.mkl.is_available()  # without it, a batch is a loop of calls


def suits(rows: int, weight: Tensor) -> bool:
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return _HAS_MKL and is_plain and 0 < rows <= _MOST_ROWS and len(weight) % _STRETCHES == 0


def _rows_go_first(rows: int) -> bool:
    """More rows fill a vector register, and are quicker as the second factor."""
    return rows <= (4 if matmul.is_on("cpu") else 12)


def empty_input(rows: int, width: int) -> Tensor:
    """[rows, width], in the order in which `FewRows` reads it."""
    if _rows_go_first(rows):
        return torch.empty(rows, width, dtype=torch.float32)
    return torch.empty(width, rows, dtype=torch.float32).T


def by_stretch(x: Tensor) -> Tensor:
    """A view in the shape of a `FewRows.result`."""
    return x.unflatten(-1, (_STRETCHES, -1))


class FewRows:
    """Multiplies what `x` holds at the time by weights of one height. Each product replaces `result`."""

    def __init__(self, x: Tensor, height: int) -> None:
        rows, parts = len(x), height // _STRETCHES
        self._x, self._rows_first = x, _rows_go_first(rows)
        self._is_whole = not self._rows_first and matmul.is_on("cpu")
        if self._is_whole:
            self._out = x.new_empty(height, rows)
            self.result = by_stretch(self._out.T)
        elif self._rows_first:
            self._out = x.new_empty(parts, rows, _STRETCHES)
            self.result = self._out.permute(1, 2, 0)
        else:
            self._out = x.new_empty(parts, _STRETCHES, rows)
            self.result = self._out.permute(2, 1, 0)

    def times(self, weight: Tensor) -> Callable[[], Tensor]:
        """The call that makes this product."""
        if self._is_whole:
            columns = self._x.T
            return lambda: self._out.copy_(onednn.product(weight, columns))
        parts, x = weight.view(_STRETCHES, -1, weight.shape[1]).transpose(0, 1), self._x.expand(len(self._out), -1, -1)
        return partial(torch.bmm, *((x, parts.mT) if self._rows_first else (parts, x.mT)), out=self._out)


def few_rows_linear(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    product = FewRows(empty_input(*rows.shape).copy_(rows), len(weight))
    product.times(weight)()
    return product.result.contiguous().view(*x.shape[:-1], -1)
