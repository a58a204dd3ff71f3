"""Products with a weight, and embeddings, with no second copy of the weight's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jumar.kernels.few_rows import few_rows_linear, suits
from jumar.kernels.matmul import add_weight_gradient, matmul
from jumar.kernels.saved_input import save_input, saved_input

_SLACK = 128  # numbers


def sum_gradients_in_place(parameter: Tensor) -> None:
    """For a parameter on which nothing waits for autograd to deliver a gradient, as a sharding wrapper's hooks do."""
    parameter.__dict__["sums_in_place"] = True


def sums_in_place(weight: Tensor) -> bool:
    return "sums_in_place" in weight.__dict__


def running_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() and sums_in_place(weight):
        product = _Linear.apply(x, weight)
    elif not torch.is_grad_enabled() and suits(x.numel() // x.shape[-1], weight):
        product = few_rows_linear(x, weight)
    elif kernel := matmul.fused_for(x, weight):
        product = kernel(x, weight.T)
    else:
        return functional.linear(x, weight, bias)
    return product if bias is None else product + bias


def embedding(tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    sums_coarsely = weight.is_cpu and weight.dtype != torch.float32  # torch's own backward pass, that is
    if torch.is_grad_enabled() and (sums_in_place(weight) or sums_coarsely):
        return _Embedding.apply(tokens, weight, padding)
    return functional.embedding(tokens, weight, padding)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        save_input(ctx, x)
        ctx.weight = weight  # the parameter itself, which activation checkpointing would replace by a copy
        if not x.is_cpu:
            return functional.linear(x, weight)
        if kernel := matmul.fused_for(x, weight):
            return kernel(x, weight.T)
        # Most products are soon freed, and glibc reuses a gap only for an aligned block that is a little smaller.
        rows = x.reshape(-1, x.shape[-1])
        out = x.new_empty(len(rows) * len(weight) + _SLACK)[:-_SLACK].view(len(rows), len(weight))
        return torch.mm(rows, weight.T, out=out).view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        (x,), weight = saved_input(ctx), ctx.weight
        grads, rows = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        weight.grad = grads.T @ rows if weight.grad is None else add_weight_gradient(weight.grad, grads, rows)
        return matmul(grad, weight) if ctx.needs_input_grad[0] else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.call = tokens, weight.shape, weight if sums_in_place(weight) else None, padding
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        tokens, shape, summed, padding = ctx.call
        grad = grad if padding is None else grad * (tokens != padding)[..., None]
        tokens, grad = tokens.flatten(), grad.flatten(0, -2)
        if grad.dtype != torch.float32:
            grad = _gathered_at_one_row(tokens, grad, shape[0])
        if summed is None:
            return None, grad.new_zeros(shape).index_add_(0, tokens, grad), None
        running_gradient(summed).index_add_(0, tokens, grad)
        return None, None, None


def _gathered_at_one_row(tokens: Tensor, grad: Tensor, vocabulary: int) -> Tensor:
    """Each token's rows summed in float32 into one of them. In bfloat16, a sum stops growing after 256 terms."""
    rows = torch.arange(len(tokens), device=tokens.device)
    chosen = rows.new_zeros(vocabulary).scatter_(0, tokens, rows)  # It doesn't matter which of a token's rows wins.
    sums = torch.zeros_like(grad, dtype=torch.float32)
    return sums.index_add_(0, chosen.index_select(0, tokens), grad.float()).to(grad.dtype)
