import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from jumar.kernels import head
from jumar.kernels.head import head_scores


@pytest.mark.parametrize(("chunk", "kept"), [(1, 0), (1, 6 * 256), (1, 1 << 25), (1 << 22, 1 << 25)])
@pytest.mark.parametrize(("temperature", "cap"), [(0.6, None), (1.0, None), (0.6, 3.0)])
@pytest.mark.parametrize("entropy", [True, False])
def test_chunks_give_the_whole_softmaxs_values_and_gradients(
    monkeypatch, chunk, kept, temperature, cap, entropy, library
):
    monkeypatch.setattr(head, "kept_logits", lambda kind: kept)
    monkeypatch.setattr(head, "chunk_logits", lambda kind: chunk)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 16, requires_grad=True), torch.randn(700, 16, requires_grad=True)
    rows = torch.tensor([0, 1, 1, 1, 3, 5, 4, 2])  # a branch point has several targets, and twins have the same
    tokens = torch.tensor([0, 255, 256, 256, 699, 511, 512, 3])
    weights = torch.randn(2, len(rows))

    logits = hidden.double() @ weight.double().T
    logprobs = ((cap * (logits / cap).tanh() if cap else logits) / temperature).log_softmax(1)[rows]
    expected = [logprobs[range(len(rows)), tokens].float(), -(logprobs.exp() * logprobs).sum(1).float()][: 1 + entropy]
    actual = list(head_scores(hidden, weight, rows, tokens, temperature, entropy, cap))[: 1 + entropy]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    losses = [(torch.stack(values) * weights[: len(values)]).sum() for values in (actual, expected)]
    for own, plain in zip(*(torch.autograd.grad(loss, (hidden, weight)) for loss in losses), strict=True):
        assert (own - plain).norm() < 1e-5 * plain.norm()


@pytest.mark.parametrize("kept_rows", [1, 4, 6])
@pytest.mark.parametrize("trained", [True, False])
def test_a_summed_loss_computes_each_logit_once_however_few_are_kept(monkeypatch, kept_rows, trained):
    monkeypatch.setattr(head, "kept_logits", lambda kind: kept_rows * 700)
    monkeypatch.setattr(head, "chunk_logits", lambda kind: 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 16, requires_grad=True), torch.randn(700, 16, requires_grad=trained)
    rows, tokens = torch.tensor([0, 1, 1, 1, 3, 5, 4, 2]), torch.tensor([0, 255, 256, 256, 699, 511, 512, 3])
    inputs = (hidden, weight) if trained else (hidden,)
    expected = (hidden.double() @ weight.double().T).log_softmax(1)[rows, tokens]
    with FlopCounterMode(display=False) as counter:
        actual, _ = head_scores(hidden, weight, rows, tokens, summed=True)
        gradients = torch.autograd.grad(-0.3 * actual.sum(), inputs)
    assert counter.get_total_flops() == (1 + len(inputs)) * 2 * 6 * 16 * 700
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=1e-5)
    for own, plain in zip(gradients, torch.autograd.grad(-0.3 * expected.sum(), inputs), strict=True):
        assert (own - plain).norm() < 1e-5 * plain.norm()


LONG_CONTEXT = """
import re, torch
from jumar.kernels.head import head_scores

def memory(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

hidden, weight = torch.randn(4096, 16, requires_grad=True), torch.randn(150_000, 16, requires_grad=True)
before = memory("VmRSS")
logprobs, entropy = head_scores(hidden, weight, torch.arange(4096), torch.arange(4096), entropy=True)
(logprobs.sum() + entropy.sum()).backward()
assert weight.grad.isfinite().all()
print(memory("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_entropy_over_a_long_context_never_holds_all_the_logits():
    added = int(subprocess.run([sys.executable, "-c", LONG_CONTEXT], capture_output=True, check=True).stdout)
    assert added < 0.7e9  # they would take 2.5 GB


def test_an_entropy_that_is_only_logged_changes_no_bit():
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 16, requires_grad=True), torch.randn(700, 16, requires_grad=True)
    rows, tokens, results = torch.arange(9), torch.randint(700, (9,)), []
    for entropy in (False, True):
        logprobs, _ = head_scores(hidden, weight, rows, tokens, 0.7, entropy)
        results.append([logprobs, *torch.autograd.grad(logprobs.square().sum(), (hidden, weight))])
    assert all(map(torch.equal, *results))
