"""The distillation loss from two models' hidden states. It holds the logits of a bounded number of rows."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jumar.devices.hardware import chunk_logits, kept_logits
from jumar.kernels.matmul import matmul
from jumar.recipe.teacher import TeacherOptions


class TeacherTargets:
    """What the teacher predicts at each target. No dataclass or tuple, whose tensors a sharding wrapper would round."""

    def __init__(
        self, options: TeacherOptions, vocabulary: int, outputs: Tensor, head: Callable[[Tensor], Tensor] | None
    ) -> None:
        """`outputs` are hidden states for `head` or, with none, the result of `top_logits`."""
        self.options, self._vocabulary, self._outputs, self._head = options, vocabulary, outputs, head

    def divergence(self, targets: slice, student_logits: Tensor) -> Tensor:
        outputs, options = self._outputs[targets], self.options
        if self._head:
            teacher, student = (logits[:, : self._vocabulary] for logits in (self._head(outputs), student_logits))
        else:
            teacher, tokens = outputs.chunk(2, dim=1)
            student = student_logits.gather(1, tokens.long())
        p = (teacher / (options.temperature * options.extra_temperature)).log_softmax(1)
        return _DIVERGENCES[options.divergence](p, (student / options.temperature).log_softmax(1), options)


class Distilled(NamedTuple):
    """For each target."""

    loss: Tensor  # the only one with a gradient, which is right for a multiple of its plain sum
    logprobs: Tensor
    divergence: Tensor


def top_logits(hidden: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int, k: int) -> Tensor:
    """Each row's k highest logits, and then their tokens, which float32 holds exactly."""
    found = hidden.new_empty(len(hidden), 2 * k, dtype=torch.float32)
    for rows in _spans(len(hidden), chunk_logits(hidden.device.type) // vocabulary):
        found[rows, :k], found[rows, k:] = head(hidden[rows])[:, :vocabulary].topk(k)
    return found


def distillation_head(
    hidden: Tensor, weight: Tensor, tokens: Tensor, teacher: TeacherTargets, cap: float | None = None
) -> Distilled:
    """`tokens[i]` follows `hidden[i]`. `cap` is as for `head_scores`."""
    return Distilled(*_DistillationHead.apply(hidden, weight, tokens, teacher, cap, torch.is_grad_enabled()))


class _DistillationHead(torch.autograd.Function):
    """Makes the gradient at once, so that neither model's logits are made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, teacher: TeacherTargets, cap: Any, trains: bool
    ) -> tuple[Tensor, ...]:
        kind, share = hidden.device.type, teacher.options.weight
        losses, logprobs, divergences = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        hidden_grad = torch.empty_like(hidden) if trains else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains and weight.requires_grad else None
        # The products take many rows at once, for speed. The formulas take few, since they keep many float32 tensors.
        for block in _spans(len(hidden), kept_logits(kind) // 2 // len(weight)):
            products = matmul(hidden[block], weight.T)
            for own in _spans(len(products), chunk_logits(kind) // 4 // len(weight)):
                rows = slice(block.start + own.start, block.start + own.stop)
                with torch.set_grad_enabled(trains):
                    raw = products[own].detach().float().requires_grad_(trains)
                    logits = cap * (raw / cap).tanh() if cap else raw
                    logprob = logits.log_softmax(1).gather(1, tokens[rows, None])[:, 0]
                    divergence = teacher.divergence(rows, logits)
                    loss = share * divergence - (1 - share) * logprob
                    total = loss.sum()
                losses[rows], logprobs[rows], divergences[rows] = loss, logprob, divergence
                if trains:
                    products[own] = torch.autograd.grad(total, raw)[0]
            if hidden_grad is not None:
                hidden_grad[block] = matmul(products, weight)
            if weight_grad is not None:
                weight_grad += matmul(products.T, hidden[block])
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.mark_non_differentiable(logprobs, divergences)
        return losses, logprobs, divergences

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        weight_grad = None if weight_grad is None else weight_grad.mul_(grad[0]).to(hidden_grad.dtype)
        return (hidden_grad * grad[:, None]).to(hidden_grad.dtype), weight_grad, None, None, None, None


def _spans(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


# Below, p is the teacher's log-probabilities and q the student's: [rows, tokens].


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _mixture(p: Tensor, q: Tensor, teachers_share: float) -> Tensor:
    return torch.logaddexp(p + math.log(teachers_share), q + math.log1p(-teachers_share))


def _js(p: Tensor, q: Tensor, options: TeacherOptions) -> Tensor:
    middle = _mixture(p, q, 0.5)
    return (_kl(p, middle) + _kl(q, middle)) / 2


def _adaptive(p: Tensor, q: Tensor, options: TeacherOptions) -> Tensor:
    with torch.no_grad():
        rising, order = p.exp().sort(dim=1, stable=True)
        gaps = (rising - q.gather(1, order).exp()).abs()
        in_tail = (gaps * (rising.cumsum(1) <= options.tail)).sum(1) / gaps.sum(1).clamp(min=1e-30)
    return (1 - in_tail) * _kl(p, q) + in_tail * _kl(q, p)


_DIVERGENCES: dict[str, Callable[[Tensor, Tensor, TeacherOptions], Tensor]] = {
    "forward_kl": lambda p, q, options: _kl(p, q),
    "reverse_kl": lambda p, q, options: _kl(q, p),
    "js": _js,
    "skewed_forward_kl": lambda p, q, options: _kl(p, _mixture(p, q, options.skew)),
    "skewed_reverse_kl": lambda p, q, options: _kl(q, _mixture(p, q, 1 - options.skew)),
    "adaptive_kl": _adaptive,
}
