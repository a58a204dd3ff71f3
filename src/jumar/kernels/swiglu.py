"""SiLU of the first half of the last axis, times the second half."""

import torch
from torch import Tensor

from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike


def _reference(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _npu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(x, dim=-1)


swiglu = Operator(
    "swiglu",
    _reference,
    lambda draw: (draw.variable(draw.sizes.tokens, 2 * draw.sizes.inner),),
    npu=Fused(_npu, lambda x: alike(NPU_FLOATS, x)),
)
