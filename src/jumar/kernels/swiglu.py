"""SiLU of the first half of the last axis, times the second half."""

from typing import Any

import torch
from torch import Tensor

from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike


def _reference(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class _SiluTimes(torch.autograd.Function):
    """Works the SiLU out again in the backward pass, rather than keep it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), torch.nn.functional.silu(gate).mul_(grad)


def silu_times(gate: Tensor, up: Tensor) -> Tensor:
    """For halves that lie apart, where no fused kernel makes it worth joining them."""
    return _SiluTimes.apply(gate, up) if torch.is_grad_enabled() else torch.nn.functional.silu(gate).mul_(up)


def _npu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(x, dim=-1)


swiglu = Operator(
    "swiglu",
    _reference,
    lambda draw: (draw.variable(draw.sizes.tokens, 2 * draw.sizes.inner),),
    npu=Fused(_npu, lambda x: alike(NPU_FLOATS, x)),
)
