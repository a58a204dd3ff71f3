"""Root-mean-square normalisation over the last axis."""

from typing import Any

import torch
from torch import Tensor

from jumar.kernels.examples import Examples
from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike


def _reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def _npu(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0]


def _cuda(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def _example(draw: Examples) -> tuple[Any, ...]:
    # The values are small enough for epsilon to matter.
    return draw.variable(1, draw.sizes.tokens, draw.sizes.hidden, scale=0.005), draw.variable(draw.sizes.hidden), 1e-5


rms_norm = Operator(
    "rms_norm",
    _reference,
    _example,
    npu=Fused(_npu, lambda x, weight, epsilon: alike(NPU_FLOATS, x, weight) and 2 <= x.ndim <= 8),
    cuda=Fused(_cuda, lambda x, weight, epsilon: x.dtype == weight.dtype),
)
