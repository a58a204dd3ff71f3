import numpy as np
import pytest
import torch

from jumar.kernels import chains
from jumar.kernels.attention import chain_attention
from jumar.models.attention import Scoring, TreeAttention
from jumar.packing.tree import build_tree
from tests.support.npu_on_cpu import record_calls, use_npu_kernels


def by_hand(q, k, v, tree, scale, window=None, cap=None, sinks=None):
    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in tree.paths:
        for end, row in enumerate(path):
            visible[row, path[: end + 1][-(window or len(path)) :]] = True
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    mass = (cap * torch.tanh(scores / cap) if cap else scores).exp() * visible
    total = mass.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", mass / total, v)


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("group_keys", [1, 700, 10_000])
@pytest.mark.parametrize("share", [True, False])
def test_chains_attend_as_a_dense_tree_mask_does(monkeypatch, reference, group_keys, share):
    monkeypatch.setattr(chains, "GROUP_KEYS", group_keys)
    attention = chain_attention.reference if reference else chain_attention.fused["cpu"].kernel
    trunk = list(range(300))  # longer than the reference's block
    sequences = [trunk, [*trunk[:40], *[7] * 270], [*trunk[:40], 7, 8], [*trunk[:299], 1], trunk[:10], [9]]
    tree = build_tree([np.array(sequence, np.int32) for sequence in sequences], share)
    torch.manual_seed(0)
    q, k, v = (torch.randn(8, heads, len(tree)).transpose(0, 2).requires_grad_() for heads in (4, 2, 2))  # strided
    grad = torch.randn_like(q)

    actual = attention(q, k, v, chains.group_chains(tree.chain_lengths, tree.chain_paths, q.device), 0.4)
    expected = by_hand(q.double(), k.double(), v.double(), tree, 0.4).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), grad) for out in (actual, expected)))


@pytest.mark.parametrize("npu", [False, True])
@pytest.mark.parametrize(
    ("window", "cap", "has_sinks"),
    [(1, None, False), (37, None, False), (309, None, False), (None, 1.5, False), (None, None, True), (37, None, True),
     (37, 1.5, True)],
)  # fmt: skip
def test_windows_caps_and_sinks_hold_along_each_path(monkeypatch, npu, window, cap, has_sinks):
    monkeypatch.setattr(chains, "GROUP_KEYS", 400)
    if npu:
        use_npu_kernels(monkeypatch)
    called = record_calls(monkeypatch)
    trunk = list(range(300))
    sequences = [trunk, [*trunk[:40], *[7] * 270], [*trunk[:40], 7, 8], [*trunk[:20], 1], [9]]
    tree = build_tree([np.array(sequence, np.int32) for sequence in sequences])
    torch.manual_seed(0)
    inputs = [torch.randn(len(tree), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4, requires_grad=True) if has_sinks else None
    attention = TreeAttention(tree.chain_lengths, tree.chain_paths, inputs[0].device)

    actual = attention(*inputs, Scoring(0.4, window, cap, sinks))
    expected = by_hand(*(x.double() for x in inputs), tree, 0.4, window, cap, sinks).float()
    torch.testing.assert_close(actual, expected)
    grad, variables = torch.randn_like(actual), [*inputs, sinks] if has_sinks else inputs
    gradients = (torch.autograd.grad(out, variables, grad) for out in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-5)
    assert bool(called) == (npu and not cap)


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    tree = build_tree([np.array([*range(200), 500 + branch], np.int32) for branch in range(50)])
    q, k, v = (torch.randn(len(tree), 2, 8, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        chain_attention(q, k, v, chains.group_chains(tree.chain_lengths, tree.chain_paths, q.device), 1.0)
    assert sum(saved) < 5 * q.numel()


def test_a_tree_that_forks_at_many_depths_attends_as_its_mask_does():
    """Each fork is 20 tokens after the last, which is enough for a block of keys of its own."""
    paths = [np.repeat([int(bit) + 2 * depth for depth, bit in enumerate(f"{leaf:05b}")], 20) for leaf in range(32)]
    tree = build_tree([path.astype(np.int32) for path in paths])
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(tree), heads, 8, requires_grad=True) for heads in (2, 2, 2))
    grad, groups = torch.randn_like(q), chains.group_chains(tree.chain_lengths, tree.chain_paths, q.device)
    actual = chain_attention.fused["cpu"].kernel(q, k, v, groups, 0.4)
    expected = by_hand(q.double(), k.double(), v.double(), tree, 0.4).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), grad) for out in (actual, expected)))
