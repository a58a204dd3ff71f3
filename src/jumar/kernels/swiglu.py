"""SiLU of a gate, times an up projection."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from jumar.kernels.compiled import Compiled, lacks_triton
from jumar.kernels.examples import ExampleInputs
from jumar.kernels.operator import NPU_FLOATS, Fused, Operator, alike
from jumar.kernels.saved_input import recomputable


def _reference(x: Tensor) -> Tensor:
    """The gate is the first half of the last axis."""
    gate, up = x.chunk(2, dim=-1)
    return silu(gate) * up


def _product(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad * up, gate), silu(gate).mul_(grad)


_compiled_product, _compiled_gradients = Compiled(_product), Compiled(_gradients)


class _SiluTimes(torch.autograd.Function):
    """Works the SiLU out again in the backward pass, rather than keep it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gradients = _compiled_gradients if compiled else _gradients
        return (_compiled_product if compiled else _product)(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.gradients(grad, *ctx.saved_tensors), None


def silu_times(gate: Tensor, up: Tensor) -> Tensor:
    """For halves that lie apart. They are joined only for a fused kernel that needs it."""
    if kernel := swiglu.fused_for(gate):
        return _SiluTimes.apply(gate, up, True) if kernel is _cuda else kernel(torch.cat([gate, up], dim=-1))
    if not torch.is_grad_enabled():
        return _product(gate, up)
    return recomputable(_SiluTimes.apply(gate, up, False), _product, gate, up)


def _cuda(x: Tensor) -> Tensor:
    return _SiluTimes.apply(*x.chunk(2, dim=-1), True)


def _npu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(x, dim=-1)


swiglu = Operator(
    "swiglu",
    _reference,
    lambda draw: (draw.variable(draw.sizes.tokens, 2 * draw.sizes.inner),),
    cuda=Fused(_cuda, lambda x: alike(NPU_FLOATS, x), lacks_triton),
    npu=Fused(_npu, lambda x: alike(NPU_FLOATS, x)),
)


def _gate_up(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return silu(linear(x, gate_weight)) * linear(x, up_weight)


class _StackedProducts(torch.autograd.Function):
    """Writes the gate's rows and then the up projection's into one tensor, so that no copy has to join them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        stacked = x.new_empty(2 * len(x), len(weights[0]))
        for weight, half in zip(weights, stacked.chunk(2), strict=True):
            torch.mm(x, weight.T, out=half)
        return stacked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), halves = ctx.saved_tensors, grad.chunk(2)
        x_grad = (halves[0] @ weights[0]).add_(halves[1] @ weights[1]) if ctx.needs_input_grad[0] else None
        wanted = zip(halves, ctx.needs_input_grad[1:], strict=True)
        return x_grad, *(half.T @ x if is_wanted else None for half, is_wanted in wanted)


def _npu_gate_up(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    stacked = _StackedProducts.apply(x.flatten(0, -2), gate_weight, up_weight)
    return torch.ops.npu.npu_swiglu(stacked, dim=0).unflatten(0, x.shape[:-1])


def _npu_gate_up_accepts(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> bool:
    numbers = 2 * len(gate_weight) * x.numel() // x.shape[-1]  # the kernel takes them as one row
    return alike(NPU_FLOATS, x, gate_weight, up_weight) and numbers < 2**31


def _gate_up_example(draw: ExampleInputs) -> tuple[Any, ...]:
    sizes = draw.sizes
    weights = (draw.variable(sizes.inner, sizes.hidden, scale=sizes.hidden**-0.5) for _ in range(2))
    return draw.variable(1, sizes.tokens, sizes.hidden), *weights


gate_up = Operator("gate_up", _gate_up, _gate_up_example, npu=Fused(_npu_gate_up, _npu_gate_up_accepts))
