"""Tests that need the simulated device. test_simulated.py runs them in a process that has it."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from jumar.devices.pick import pick_device
from jumar.diagnose.kernel_checks import check_kernels
from jumar.kernels.delta_rule import delta_rule
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.selection import EVERY, select_kernels
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.packing.microbatch import MicroBatch, SequenceShard
from jumar.parallel.mesh import Mesh
from jumar.recipe.model import KernelOptions
from jumar.types import Batch, Sample
from tests.ascend.test_acceptance import CHATS, SAMPLES, sft, train
from tests.support import npu_device, npu_operators
from tests.support.npu_on_cpu import forget_selection, record_calls
from tests.support.rig import learner_for

pytestmark = pytest.mark.npu


@pytest.fixture
def device(monkeypatch):
    forget_selection(monkeypatch)
    return pick_device("auto")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
        (lambda x: x.double(), "DT_DOUBLE"),
        (lambda x: x.numpy(), "(?i)numpy"),
        (lambda x: torch.special.bessel_j0(x), "no kernel"),
        (lambda x: torch.cuda.empty_cache(), "torch.cuda"),
    ],
)
def test_the_device_refuses_what_an_npu_would(device, mistake, message):
    with pytest.raises((RuntimeError, TypeError, AssertionError), match=message):
        mistake(torch.ones(4, device=device.torch))


def test_memory_that_nothing_wrote_is_nan(device):
    zeros, nowhere = torch.zeros(3, device=device.torch), torch.arange(0, device=device.torch)
    for fresh in (torch.empty(3, device=device.torch), zeros.new_empty(3), zeros.index_copy(0, nowhere, zeros[:0])):
        assert fresh.cpu().isnan().all()


def test_a_sequence_rank_with_no_targets_adds_zeros_to_its_groups_scores(device):
    sample = Sample(np.arange(8, dtype=np.int32), np.arange(8) >= 6)  # The first half is all prompt.
    micro = MicroBatch([(sample,)], False, device.torch)
    scores = torch.tensor([-1.0, -2.0]).to(device.torch).requires_grad_()
    total = sum(SequenceShard(micro, rank, 2).among_all(scores) for rank in range(2))
    total.sum().backward()
    assert total.tolist() == [-1, -2]
    assert scores.grad.tolist() == [1, 1]


@pytest.mark.parametrize(("dtype", "masters"), [("bfloat16", True), ("bfloat16", False), ("float32", True)])
def test_a_step_leaves_nothing_to_the_aicpu(tiny, device, dtype, masters):
    learner = learner_for(tiny("qwen3_moe"), mesh=Mesh(device), model={"dtype": dtype, "master_weights": masters})
    npu_device.on_aicpu.clear()
    learner.step(Batch([(sample,) for sample in SAMPLES]), CrossEntropy(), 1)
    assert not npu_device.on_aicpu


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_step_calls_every_fused_operator_and_waits_in_no_layer(tiny, device, monkeypatch, family):
    called = record_calls(monkeypatch)
    waits = []
    for layers in (1, 3):
        learner = learner_for(tiny(family, num_hidden_layers=layers), mesh=Mesh(device))
        for _ in range(2):  # The first may build the mask.
            npu_device.calls.clear()
            learner.step(Batch([(sample,) for sample in SAMPLES]), CrossEntropy(), 1)
        waits.append(npu_device.calls["wait"])
    assert family == "qwen3" or called == npu_operators.STAND_INS.keys()
    assert waits[0] == waits[1] > 0


def test_a_job_replaces_a_wrong_kernel_loudly_and_gets_the_right_loss(tiny, device, tmp_path, monkeypatch):
    recipe = sft(tiny(), device, steps=1)
    [expected] = train(tmp_path, "cpu", CHATS, recipe, "device=cpu")
    right = npu_operators.npu_fusion_attention

    def average(query, **given):
        return right(query=torch.zeros_like(query), **given)

    monkeypatch.setitem(npu_operators.STAND_INS, "npu_fusion_attention", average)
    [found] = train(tmp_path, "run", CHATS, recipe, "model.dtype=float32")
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    records = [path.read_text() for path in (tmp_path / "run").iterdir() if path.is_file()]
    assert any("attention runs on its slower reference kernel" in text for text in records)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert "wrong by" in record["kernels"]["attention"]
    assert record["environment"]["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"


def test_what_a_rank_starts_after_a_backward_pass_may_use_every_core(tiny, device, tmp_path):
    train(tmp_path, "run", CHATS, sft(tiny(), device, steps=1))
    assert int(subprocess.check_output([shutil.which("nproc")], env={})) == len(npu_device.CORES)


def test_a_delta_rule_that_lacks_its_package_is_announced(device, caplog):
    select_kernels(device, torch.bfloat16, KernelOptions(), ExampleSizes(32, 64, state_size=16), [delta_rule])
    assert "delta_rule runs on its slower reference kernel, since flash-linear-attention" in caplog.text


def test_the_doctor_shows_a_wrong_kernel_among_the_right_ones(device, monkeypatch):
    monkeypatch.setattr(ExampleSizes, "usual", lambda kind: ExampleSizes(32, 64, hidden=64, inner=32, head_size=16))
    monkeypatch.setitem(npu_operators.STAND_INS, "npu_swiglu", lambda self, dim: self.chunk(2, dim)[0])
    findings = {finding.check: finding for finding in check_kernels(device)}
    assert findings.pop("swiglu").status == findings.pop("gate_up").status == "fail"
    assert "flash-linear-attention is not installed" in findings.pop("delta_rule").detail
    assert "npu has no fused kernel" in findings.pop("matmul").detail
    assert len(findings) == len(EVERY) - 4
    assert all(finding.status == "ok" and "ms against" in finding.detail for finding in findings.values())
