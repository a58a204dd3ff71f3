"""A frozen weight's product plus a low-rank adapter's, summed by the products themselves.

Apart, scaling and adding take three more passes over the output forward, and three backward.
"""

from typing import Any

import torch
from torch import Tensor

from jumar.kernels.matmul import matmul
from jumar.kernels.saved_input import save_input, saved_input


def adapted_linear(x: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """x (weight + scale x up down)^T, with no gradient for `weight`."""
    return _AdaptedLinear.apply(x, weight, down, up, scale)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        out, low = matmul(x, weight.T).detach(), torch.mm(x.flatten(0, -2), down.T).mul_(scale)
        out.view(len(low), len(weight)).addmm_(low, up.T)
        save_input(ctx, x, low, weight, down, up)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, weight, down, up), grad = saved_input(ctx), grad.flatten(0, -2)
        low_grad = torch.mm(grad, up).mul_(ctx.scale)
        down_grad, up_grad = torch.mm(low_grad.T, x.flatten(0, -2)), torch.mm(low.T, grad).T
        x_grad = matmul(grad, weight).addmm_(low_grad, down).view_as(x) if ctx.needs_input_grad[0] else None
        return x_grad, None, down_grad, up_grad, None
