import subprocess
import sys

import pytest
import torch

from jumar.kernels import head
from jumar.kernels.head import head_scores


@pytest.mark.parametrize(("chunk", "kept"), [(1, 0), (1, 6 * 256), (1, 1 << 25), (1 << 22, 1 << 25)])
@pytest.mark.parametrize("temperature", [0.6, 1.0])
@pytest.mark.parametrize("entropy", [True, False])
def test_chunks_give_the_whole_softmaxs_values_and_gradients(monkeypatch, chunk, kept, temperature, entropy):
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    monkeypatch.setattr(head, "chunk_logits", lambda kind: chunk)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 16, requires_grad=True), torch.randn(700, 16, requires_grad=True)
    rows = torch.tensor([0, 1, 1, 1, 3, 5, 4, 2])  # a branch point has several targets, and twins have the same
    tokens = torch.tensor([0, 255, 256, 256, 699, 511, 512, 3])
    weights = torch.randn(2, len(rows))

    logprobs = (hidden.double() @ weight.double().T / temperature).log_softmax(1)[rows]
    expected = [logprobs[range(len(rows)), tokens].float(), -(logprobs.exp() * logprobs).sum(1).float()][: 1 + entropy]
    actual = list(head_scores(hidden, weight, rows, tokens, temperature, entropy))[: 1 + entropy]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    losses = [(torch.stack(values) * weights[: len(values)]).sum() for values in (actual, expected)]
    for own, plain in zip(*(torch.autograd.grad(loss, (hidden, weight)) for loss in losses), strict=True):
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
