"""The two collectives that autograd passes through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def exchange(
    x: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all on the first axis: `sent[r]` rows go to rank r and `received[r]` come from it. Even if unset."""
    return _Exchange.apply(x, group, sent, received)


def total(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """The sum over a group whose ranks all go on to compute the same loss from it."""
    return x if group is None else _Total.apply(x, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = group, received, sent
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return exchange(grad, *ctx.way_back), None, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Each rank already has the loss's whole gradient. Summing these would count the loss once a rank.
        return grad, None
