"""Root-mean-square normalisation over the last axis."""

from typing import Any

import torch
from torch import Tensor

from jumar.kernels.examples import ExampleInputs
from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike
from jumar.kernels.saved_input import recomputable


def _reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def _scaled(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    return (x * factor).mul_(weight)


class _InFewPasses(torch.autograd.Function):
    """Makes one tensor each way, and keeps only `x`. A CPU's time goes to writing new ones."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, factor, weight)
        return recomputable(_scaled(x, factor, weight), _scaled, x, factor, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, factor, weight = ctx.saved_tensors
        product = grad * x
        along = (product @ weight)[..., None].mul_(factor.square())
        weight_grad = product.flatten(0, -2).T @ factor.flatten() if ctx.needs_input_grad[1] else None
        x_grad = torch.mul(grad, weight, out=product).addcmul_(x, along, value=-1 / len(weight)).mul_(factor)
        return x_grad, weight_grad, None


def _npu(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0]


def _cuda(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def _example(draw: ExampleInputs) -> tuple[Any, ...]:
    # The values are small enough for epsilon to matter.
    return draw.variable(1, draw.sizes.tokens, draw.sizes.hidden, scale=0.005), draw.variable(draw.sizes.hidden), 1e-5


rms_norm = Operator(
    "rms_norm",
    _reference,
    _example,
    cpu=Fused(_InFewPasses.apply, lambda x, weight, epsilon: alike((torch.float32,), x, weight) and x.ndim > 1),
    npu=Fused(_npu, lambda x, weight, epsilon: alike(NPU_FLOATS, x, weight) and 2 <= x.ndim <= 8),
    cuda=Fused(_cuda, lambda x, weight, epsilon: x.dtype == weight.dtype),
)
