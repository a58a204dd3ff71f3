"""Log-probabilities and entropy from hidden states, without ever holding tokens x vocabulary.

The chunks run along the vocabulary, so that each row of the weight's gradient is written once.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 1 << 22}  # stays in the cache
_ACCELERATOR_CHUNK_LOGITS = 1 << 26


def head_scores(
    hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float = 1.0, entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each `tokens[i]` after `hidden[rows[i]]` and, if asked for, the entropy there."""
    logprobs, entropies = _Head.apply(hidden, weight, rows, tokens, temperature, entropy)
    return logprobs, entropies[rows] if entropy else None


def _width(hidden: Tensor) -> int:
    budget = _CHUNK_LOGITS.get(hidden.device.type, _ACCELERATOR_CHUNK_LOGITS)
    return max(256, budget // max(len(hidden), 1) // 256 * 256)


def _chunks(hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Iterator[tuple[Any, ...]]:
    """Each chunk's span and float32 logits, with every token's column in it and whether it is there."""
    width = _width(hidden)
    for start in range(0, len(weight), width):
        span = slice(start, start + width)
        logits = (hidden @ weight[span].T).float()
        if temperature != 1:
            logits /= temperature
        columns = (tokens - start).clamp(0, logits.shape[1] - 1)
        yield span, logits, columns, columns == tokens - start


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        picked = hidden.new_zeros(len(tokens), dtype=torch.float32)
        # Made beforehand: small results kept between the chunks stop a CPU's heap from reusing the chunks' memory.
        by_chunk, means = picked.new_empty(2, math.ceil(len(weight) / _width(hidden)), len(hidden))
        for index, (_, logits, columns, inside) in enumerate(_chunks(hidden, weight, tokens, temperature)):
            picked.copy_(torch.where(inside, logits[rows, columns], picked))
            peak = logits.amax(1)
            logits -= peak[:, None]
            mass = logits.exp() if entropy else logits.exp_()
            total = mass.sum(1)
            by_chunk[index] = peak + total.log()
            if entropy:
                means[index] = peak + mass.mul_(logits).sum(1) / total
        logsumexp = by_chunk.logsumexp(0)
        mean_logit = (by_chunk.softmax(0) * means).sum(0) if entropy else None
        ctx.save_for_backward(hidden, weight, rows, tokens, logsumexp, mean_logit)
        ctx.temperature = temperature
        return picked - logsumexp[rows], None if mean_logit is None else logsumexp - mean_logit

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, tokens, logsumexp, mean_logit = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for span, logits, columns, inside in _chunks(hidden, weight, tokens, ctx.temperature):
            factor = row_grad
            if entropy_grad is not None:
                factor = (mean_logit[:, None] - logits).mul_(entropy_grad[:, None] / ctx.temperature).add_(row_grad)
            logit_grad = logits.sub_(logsumexp[:, None]).exp_().mul_(factor)
            logit_grad.view(-1).index_add_(0, rows * logit_grad.shape[1] + columns, grad * inside)
            logit_grad = logit_grad.to(hidden.dtype)
            hidden_grad += logit_grad @ weight[span]
            if weight_grad is not None:
                torch.mm(logit_grad.T, hidden, out=weight_grad[span])
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None
