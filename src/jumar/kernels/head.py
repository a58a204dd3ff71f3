"""Log-probabilities and entropy from hidden states, holding a bounded share of tokens x vocabulary.

The chunks run along the vocabulary, so that each row of the weight's gradient is written once. Logits are kept for the
backward pass as far as `kept_logits` allows, and the rest are computed again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jumar.devices.hardware import chunk_logits, kept_logits
from jumar.kernels.linear import running_gradient, sums_in_place
from jumar.kernels.matmul import add_weight_gradient, matmul


def head_scores(
    hidden: Tensor,
    weight: Tensor,
    rows: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    entropy: bool = False,
    cap: float | None = None,
    summed: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each `tokens[i]` after `hidden[rows[i]]` and, if asked for, the entropy there.

    `cap` bounds the logits by cap x tanh(logit / cap), before the temperature. `summed` promises that the loss is a
    multiple of the plain sum of the log-probabilities. Their gradient is then made at once, so no logit is made twice.
    """
    room = kept_logits(hidden.device.type) if torch.is_grad_enabled() else 0
    softmax = _Softmax(temperature, cap, entropy, room)
    if summed and not entropy and 0 < room < len(hidden) * len(weight):
        return _SummedHead.apply(hidden, weight, rows, tokens, softmax), None
    logprobs, entropies = _Head.apply(hidden, weight, rows, tokens, softmax)
    return logprobs, entropies[rows] if entropy else None


@dataclass(frozen=True)
class _Softmax:
    temperature: float
    cap: float | None
    entropy: bool
    room: int  # the logits that may be kept

    def forward(
        self, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, kept: dict[int, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each target's logit, and each row's log-sum-exp and mean logit. Fills `kept`, in compute precision."""
        spans, places, owners = _chunks(hidden, weight, rows, tokens)
        # Made beforehand: small results kept between the chunks stop a CPU's heap from reusing the chunks' memory.
        picks = hidden.new_empty(len(spans), len(tokens), dtype=torch.float32)
        peaks, totals, means = (picks.new_empty(len(spans), len(hidden)) for _ in range(3))
        # So are these. Each chunk's own would leave a gap of that size between the kept ones.
        work = picks.new_empty(1 + self.entropy, len(hidden) * spans[0].stop)
        for index, span in enumerate(spans):
            products = matmul(hidden, weight[span].T)
            if span.stop * len(hidden) <= self.room:
                kept[index] = products
            spare = work[:, : products.numel()].view(len(work), *products.shape)
            is_disposable = products.dtype == torch.float32 and index not in kept
            logits = self._logits(products if is_disposable else spare[0].copy_(products))
            torch.index_select(logits.view(-1), 0, places[index], out=picks[index])
            logits -= torch.amax(logits, 1, out=peaks[index])[:, None]
            mass = torch.exp(logits, out=spare[1]) if self.entropy else logits.exp_()
            torch.sum(mass, 1, out=totals[index])
            if self.entropy:
                torch.sum(mass.mul_(logits), 1, out=means[index])
        by_chunk, picked = peaks + totals.log(), picks.gather(0, owners[None])[0]
        if self.entropy:
            means = peaks + means / totals
        return picked, by_chunk.logsumexp(0), (by_chunk.softmax(0) * means).sum(0) if self.entropy else None

    def backward(
        self,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        kept: dict[int, Tensor],
        logsumexp: Tensor,
        grad: Tensor,
        mean_logit: Tensor | None = None,
        entropy_grad: Tensor | None = None,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's span, and the gradient of its products. Empties `kept`."""
        grad = grad / self.temperature
        row_grad = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)[:, None]
        spans, places, owners = _chunks(hidden, weight, rows, tokens)
        grads = grad * (owners == torch.arange(len(spans), device=owners.device)[:, None])
        for index, span in enumerate(spans):
            logits = self._logits((kept.pop(index) if index in kept else matmul(hidden, weight[span].T)).float())
            slope = 1 - (logits * (self.temperature / self.cap)).square_() if self.cap else None
            factor = row_grad
            if mean_logit is not None and entropy_grad is not None:
                factor = (mean_logit[:, None] - logits).mul_(entropy_grad[:, None] / self.temperature).add_(row_grad)
            logit_grad = logits.sub_(logsumexp[:, None]).exp_().mul_(factor)
            logit_grad.view(-1).index_add_(0, places[index], grads[index])
            yield span, (logit_grad if slope is None else logit_grad.mul_(slope)).to(hidden.dtype)

    def _logits(self, products: Tensor) -> Tensor:
        if self.cap:
            products.div_(self.cap).tanh_().mul_(self.cap)
        return products if self.temperature == 1 else products.div_(self.temperature)


def _chunks(hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor) -> tuple[list[slice], list[Tensor], Tensor]:
    """The chunks' spans; for each, the targets' places in its flat logits; and each target's chunk.

    A target's place in any chunk but its own is valid, and means nothing.
    """
    width = max(256, chunk_logits(hidden.device.type) // max(len(hidden), 1) // 256 * 256)
    spans = [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]
    columns, last_width = tokens % width, spans[-1].stop - spans[-1].start
    places = [rows * width + columns] * (len(spans) - 1) + [rows * last_width + columns.clamp(max=last_width - 1)]
    return spans, places, tokens // width


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, softmax: _Softmax
    ) -> tuple[Tensor, Tensor | None]:
        ctx.softmax, ctx.kept = softmax, {}
        ctx.set_materialize_grads(False)  # an entropy that is only logged then costs nothing in the backward pass
        picked, logsumexp, mean_logit = softmax.forward(hidden, weight, rows, tokens, ctx.kept)
        ctx.save_for_backward(hidden, weight, rows, tokens, logsumexp, mean_logit)
        ctx.in_place = weight if sums_in_place(weight) else None
        return picked - logsumexp[rows], None if mean_logit is None else logsumexp - mean_logit

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, tokens, logsumexp, mean_logit = ctx.saved_tensors
        grad = logsumexp.new_zeros(len(tokens)) if grad is None else grad
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and ctx.in_place is None else None
        chunks = ctx.softmax.backward(hidden, weight, rows, tokens, ctx.kept, logsumexp, grad, mean_logit, entropy_grad)
        for span, logit_grad in chunks:
            hidden_grad += matmul(logit_grad, weight[span])
            if weight_grad is not None:
                torch.mm(logit_grad.T, hidden, out=weight_grad[span])
            elif ctx.in_place is not None:
                add_weight_gradient(running_gradient(ctx.in_place)[span], logit_grad, hidden)
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None


class _SummedHead(torch.autograd.Function):
    """Takes as many rows at a time as it can keep the logits of, and makes the gradient of their sum at once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, softmax: _Softmax) -> Tensor:
        logprobs = hidden.new_zeros(len(tokens), dtype=torch.float32)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        height = max(softmax.room // len(weight), 1)
        for start in range(0, len(hidden), height):
            block = hidden[start : start + height]
            own = (rows - start).clamp(0, len(block) - 1)
            inside = own == rows - start
            kept: dict[int, Tensor] = {}
            picked, logsumexp, _ = softmax.forward(block, weight, own, tokens, kept)
            logprobs = torch.where(inside, picked - logsumexp[own], logprobs)
            for span, logit_grad in softmax.backward(block, weight, own, tokens, kept, logsumexp, inside.float()):
                hidden_grad[start : start + height].add_(matmul(logit_grad, weight[span]))
                if weight_grad is not None:
                    weight_grad[span].add_(matmul(logit_grad.T, block))
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.dtype = hidden.dtype
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if made is None else made.mul_(grad[0]).to(ctx.dtype) for made in ctx.saved_tensors)
        return *scaled, None, None, None
