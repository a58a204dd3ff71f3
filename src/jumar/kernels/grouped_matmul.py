"""One matrix product for each expert, on its own run of rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from jumar.kernels.operator import Operator


def grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` [rows, in] is sorted by expert, `weight` is [experts, out, in], and `counts` has each expert's rows."""
    return GROUPED_MATMUL.kernel_for(x)(x, weight, counts)


def _reference(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([rows @ w.T for rows, w in zip(x.split(counts.tolist()), weight.unbind(), strict=True)])


GROUPED_MATMUL: Operator[Callable[..., Tensor]] = Operator("grouped_matmul", _reference)
