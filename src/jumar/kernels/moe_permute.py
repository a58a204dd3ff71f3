"""Sorting tokens by expert, and back."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from jumar.kernels.operator import Operator


class Permutation(NamedTuple):
    permute: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    unpermute: Callable[[Tensor, Tensor, Tensor], Tensor]


def permute(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """A row of `x` for each of `experts` [tokens, k], sorted stably by expert, and where each choice went."""
    return MOE_PERMUTE.kernel_for(x).permute(x, experts)


def unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's rows, summed with `weights` [tokens, k]."""
    return MOE_PERMUTE.kernel_for(rows).unpermute(rows, places, weights)


def _permute(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    order = experts.flatten().argsort(stable=True)
    return x.index_select(0, order // experts.shape[1]), order.argsort()


def _unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (rows.index_select(0, places).unflatten(0, weights.shape) * weights[..., None]).sum(1).to(rows.dtype)


MOE_PERMUTE = Operator("moe_permute", Permutation(_permute, _unpermute))
