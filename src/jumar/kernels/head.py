"""Log-probabilities and entropy from hidden states, without ever holding tokens x vocabulary.

The chunks run along the vocabulary, so that each row of the weight's gradient is written once.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jumar.devices.hardware import KEPT_LOGITS, chunk_logits
from jumar.kernels.linear import running_gradient, sums_in_place


def head_scores(
    hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float = 1.0, entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each `tokens[i]` after `hidden[rows[i]]` and, if asked for, the entropy there."""
    kept = KEPT_LOGITS // (_width(hidden) * max(len(hidden), 1)) if torch.is_grad_enabled() and not entropy else 0
    logprobs, entropies = _Head.apply(hidden, weight, rows, tokens, temperature, entropy, kept)
    return logprobs, entropies[rows] if entropy else None


def _width(hidden: Tensor) -> int:
    return max(256, chunk_logits(hidden.device.type) // max(len(hidden), 1) // 256 * 256)


def _chunks(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's span, with every token's column in it and whether it is there."""
    width = _width(hidden)
    for start in range(0, len(weight), width):
        columns = (tokens - start).clamp(0, min(width, len(weight) - start) - 1)
        yield slice(start, start + width), columns, columns == tokens - start


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        entropy: bool,
        kept: int,
    ) -> tuple[Tensor, Tensor | None]:
        picked = hidden.new_zeros(len(tokens), dtype=torch.float32)
        # Made beforehand: small results kept between the chunks stop a CPU's heap from reusing the chunks' memory.
        by_chunk, means = picked.new_empty(2, math.ceil(len(weight) / _width(hidden)), len(hidden))
        ctx.kept = {}
        for index, (span, columns, inside) in enumerate(_chunks(hidden, weight, tokens)):
            logits = _logits(hidden, weight[span], temperature)
            picked.copy_(torch.where(inside, logits[rows, columns], picked))
            peak = logits.amax(1)
            logits -= peak[:, None]
            mass = logits.exp() if entropy else logits.exp_()
            total = mass.sum(1)
            by_chunk[index] = peak + total.log()
            if index < kept:
                ctx.kept[index] = mass, peak
            if entropy:
                means[index] = peak + mass.mul_(logits).sum(1) / total
        logsumexp = by_chunk.logsumexp(0)
        mean_logit = (by_chunk.softmax(0) * means).sum(0) if entropy else None
        ctx.save_for_backward(hidden, weight, rows, tokens, logsumexp, mean_logit)
        ctx.temperature, ctx.summed = temperature, weight if sums_in_place(weight) else None
        return picked - logsumexp[rows], None if mean_logit is None else logsumexp - mean_logit

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, tokens, logsumexp, mean_logit = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and ctx.summed is None else None
        for index, (span, columns, inside) in enumerate(_chunks(hidden, weight, tokens)):
            if index in ctx.kept:
                mass, peak = ctx.kept.pop(index)
                logit_grad = mass.mul_(row_grad * (peak - logsumexp).exp()[:, None])
            else:
                logits, factor = _logits(hidden, weight[span], ctx.temperature), row_grad
                if entropy_grad is not None:
                    factor = (mean_logit[:, None] - logits).mul_(entropy_grad[:, None] / ctx.temperature).add_(row_grad)
                logit_grad = logits.sub_(logsumexp[:, None]).exp_().mul_(factor)
            logit_grad.view(-1).index_add_(0, rows * logit_grad.shape[1] + columns, grad * inside)
            logit_grad = logit_grad.to(hidden.dtype)
            hidden_grad += logit_grad @ weight[span]
            if weight_grad is not None:
                torch.mm(logit_grad.T, hidden, out=weight_grad[span])
            elif ctx.summed is not None:
                running_gradient(ctx.summed)[span].addmm_(logit_grad.T, hidden)
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None, None
