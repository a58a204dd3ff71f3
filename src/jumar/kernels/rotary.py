"""Rotary positions, pairing each channel with the one half a head away."""

from typing import Any

import torch
from torch import Tensor

from jumar.kernels.examples import Examples
from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [batch, tokens, heads, head size]; the tables are [batch or 1, tokens, 1, head size]."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _npu(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.ops.npu.npu_rotary_mul(x, cos, sin)


def _npu_accepts(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    batch, _, heads, size = x.shape
    fixed_tables = not (cos.requires_grad or sin.requires_grad)
    return alike(NPU_FLOATS, x, cos, sin) and batch < 1000 and heads < 1000 and size < 896 and fixed_tables


def _example(draw: Examples) -> tuple[Any, ...]:
    sizes = draw.sizes
    angles = draw.normal(1, sizes.tokens, 1, sizes.head_size // 2).repeat(1, 1, 1, 2)
    x = draw.variable(1, sizes.tokens, sizes.heads, angles.shape[-1])
    return x, draw.place(angles.cos()), draw.place(angles.sin())


rotary = Operator("rotary", _reference, _example, npu=Fused(_npu, _npu_accepts))
