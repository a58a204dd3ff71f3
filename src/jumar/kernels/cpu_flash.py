"""Attention over chains with a CPU's flash kernel, and no mask: each chain sees its ancestors in full and itself
causally, and the softmaxes are merged. A trunk that many chains hang on is read once for all of them."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from jumar.kernels.chains import ChainGroup, Rows, row_index

_TRUNK = 16  # the fewest keys that are worth a call of their own
# Of shared ancestors. With no limit, a long episode's turns would each be merged once for every earlier one.
_LEVELS = 3


class _KeyBlock(NamedTuple):
    queries: slice
    keys: slice | Tensor
    causal: bool


_index = partial(row_index, device=torch.device("cpu"))
_worked_out: WeakKeyDictionary[ChainGroup, list[_KeyBlock]] = WeakKeyDictionary()  # once, for all layers


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, groups: list[ChainGroup], scale: float) -> Tensor:
    for group in groups:
        if group not in _worked_out:
            _worked_out[group] = list(_blocks(group))
    return _Flash.apply(q, k, v, [block for group in groups for block in _worked_out[group]], scale)


def _blocks(group: ChainGroup) -> Iterator[_KeyBlock]:
    """A query's causal block comes before its others."""
    keys, first = group.keys, group.queries.start
    rows = np.arange(keys.start, keys.stop) if isinstance(keys, slice) else keys.numpy()
    hanging = []
    for own, seen in group.spans():
        queries, fork = slice(first + own.start, first + own.stop), seen.stop - (own.stop - own.start)
        yield _KeyBlock(queries, _index(rows[fork : seen.stop]), True)
        hanging.append((queries, rows[seen.start : fork]))
    yield from _ancestors(hanging, _LEVELS)


def _ancestors(chains: list[tuple[slice, Rows]], levels: int) -> Iterator[_KeyBlock]:
    """Neighbours whose next ancestors are the same read them together."""
    if not levels:
        yield from (_KeyBlock(own, _index(rows), False) for own, rows in chains if len(rows))
        return
    runs = (list(run) for start, run in groupby(chains, lambda chain: chain[1][:_TRUNK].tobytes()) if start)
    for run in runs:
        rows = run[0][1]
        shared = min(len(other) for _, other in run)
        for _, other in run[1:]:
            shared = int(np.append(rows[:shared] != other[:shared], True).argmax())
        yield _KeyBlock(slice(run[0][0].start, run[-1][0].stop), _index(rows[:shared]), False)
        yield from _ancestors([(own, rest[shared:]) for own, rest in run], levels - 1)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_KeyBlock], scale: float) -> Tensor:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        wide = torch.promote_types(q.dtype, torch.float32)
        out, stats = q.new_empty(q.shape, dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
        for own, keys, causal in blocks:
            found = flash(*heads_first(q[own], k[keys], v[keys]), is_causal=causal, scale=scale)
            part, logsumexp = (x[0].transpose(0, 1) for x in found)
            if causal:
                out[own], stats[own] = part, logsumexp
            else:
                out[own].lerp_(part.to(wide), torch.sigmoid(logsumexp - stats[own])[..., None])
                stats[own] = torch.logaddexp(stats[own], logsumexp)
        ctx.save_for_backward(q, k, v, out := out.to(q.dtype), stats)
        ctx.call = blocks, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        (q, k, v, out, stats), (blocks, scale), grad = ctx.saved_tensors, ctx.call, grad.contiguous()
        dq = torch.empty_like(out, dtype=stats.dtype)
        dk, dv = (x.new_zeros(x.shape, dtype=stats.dtype) for x in (k, v))
        # The kernel divides its work by key heads. Where the threads don't divide those, each query head gets its own.
        copies = q.shape[1] // k.shape[1] if k.shape[1] % torch.get_num_threads() else 1
        for own, keys, causal in blocks:
            pair = (x[keys].repeat_interleave(copies, 1) if copies > 1 else x[keys] for x in (k, v))
            inputs = heads_first(grad[own], q[own], *pair, out[own], stats[own])
            query_grad, *parts = (x[0].transpose(0, 1) for x in flash_backward(*inputs, 0.0, causal, scale=scale))
            dq[own].copy_(query_grad) if causal else dq[own].add_(query_grad)
            for total, part in zip((dk, dv), parts, strict=True):
                part = part.unflatten(1, (-1, copies)).sum(2, dtype=total.dtype) if copies > 1 else part
                total[keys].add_(part) if isinstance(keys, slice) else total.index_add_(0, keys, part.to(total.dtype))
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
