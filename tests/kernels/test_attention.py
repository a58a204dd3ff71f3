import numpy as np
import pytest
import torch

from jumar.kernels import chains
from jumar.kernels.attention import chain_attention
from jumar.packing.tree import build_tree


def by_hand(q, k, v, tree, scale):
    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in tree.paths:
        for end, row in enumerate(path):
            visible[row, path[: end + 1]] = True
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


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


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    tree = build_tree([np.array([*range(200), 500 + branch], np.int32) for branch in range(50)])
    q, k, v = (torch.randn(len(tree), 2, 8, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        chain_attention(q, k, v, chains.group_chains(tree.chain_lengths, tree.chain_paths, q.device), 1.0)
    assert sum(saved) < 5 * q.numel()
