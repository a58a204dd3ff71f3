"""CUDA's kernels, on a CPU. torch has the real norm and grouped product there; flash attention gets a stand-in."""

from itertools import pairwise

import pytest
import torch

from jumar.kernels.attention import chain_attention
from jumar.kernels.full_attention import full_attention
from jumar.kernels.grouped_matmul import grouped_matmul
from jumar.kernels.rms_norm import rms_norm
from jumar.kernels.selection import TOLERANCE
from tests.support.npu_on_cpu import trial_of


def flash(q, k, v, query_offsets, key_offsets, most_queries, most_keys, dropout, causal, *_, scale):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (dropout, causal) == (0, True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    outs, logsumexps = [], []
    for (q0, q1), (k0, k1) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        assert q1 - q0 <= most_queries and k1 - k0 <= most_keys
        scores = scale * torch.einsum("qhd,khd->hqk", q[q0:q1].float(), k[k0:k1].float())
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu((k1 - k0) - (q1 - q0) + 1)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[k0:k1].float()))
        logsumexps.append(scores.logsumexp(-1))
    return torch.cat(outs).to(q.dtype), torch.cat(logsumexps, dim=1), *torch.empty(3, 0)


def flash_backward(grad, q, k, v, out, logsumexp, *layout, scale):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        again = flash(q, k, v, *layout, scale=scale)
    assert torch.equal(out, again[0]) and torch.equal(logsumexp, again[1])
    return torch.autograd.grad(again[0], (q, k, v), grad)


@pytest.mark.parametrize(
    "operator", [chain_attention, full_attention, rms_norm, grouped_matmul], ids=lambda operator: operator.name
)
def test_the_twin_agrees_with_the_reference_through_torchs_own_schemas(operator):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "AutogradCPU")
        library.impl("_flash_attention_backward", flash_backward, "AutogradCPU")
        assert trial_of(operator).error(operator.fused["cuda"].kernel) < TOLERANCE[torch.bfloat16]
