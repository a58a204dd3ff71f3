"""The product of activations with a weight."""

from typing import Any

import torch
from torch import Tensor, nn

from jumar.devices import onednn
from jumar.kernels.examples import ExampleInputs
from jumar.kernels.operator import Fused, Operator, alike

_SMALLEST_WEIGHT = 2**16  # numbers. oneDNN takes about a millisecond to compile each new shape


def _reference(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` is [in, out]."""
    return x @ weight


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    """`total += grad.T @ x`."""
    if matmul.fused_for(grad, total):
        return total.add_(onednn.product(grad.T, x))
    return total.addmm_(grad.T, x)


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn.product(x, weight).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = onednn.product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return x_grad, None if x is None else onednn.product(grad.flatten(0, -2).T, x.flatten(0, -2)).T


def _onednn_accepts(x: Tensor, weight: Tensor) -> bool:
    are_real = {type(x), type(weight)} <= {Tensor, nn.Parameter}  # not fake, nor sharded
    return are_real and weight.numel() >= _SMALLEST_WEIGHT and x.ndim > 1 and alike((torch.float32,), x, weight)


def _example(draw: ExampleInputs) -> tuple[Any, ...]:
    return draw.variable(1, draw.sizes.tokens, 320), draw.variable(256, 320).T


ONEDNN = Fused(_OneDnn.apply, _onednn_accepts)
matmul = Operator("matmul", _reference, _example, **({"cpu": ONEDNN} if onednn.is_faster() else {}))
