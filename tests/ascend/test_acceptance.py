"""What the owner of an accelerator runs: `pytest -m npu`, or `-m cuda`. The NPU's also run on a simulated one."""

import json
import math

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from jumar.cli import app
from jumar.devices.pick import pick_device
from jumar.errors import InputError
from jumar.kernels.attention import chain_attention
from jumar.kernels.chains import group_chains
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.selection import EVERY, select_kernels
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.parallel.mesh import Mesh
from jumar.recipe.model import KernelOptions
from tests.support import oracle
from tests.support.npu_on_cpu import forget_selection
from tests.support.rig import accumulated, branching_samples, learner_for

SAMPLES = branching_samples()
ALL = {operator.name for operator in EVERY} - {"delta_rule", "matmul"}  # fused only with a package, and on a CPU
FUSED = {
    ("npu", torch.bfloat16): ALL,
    ("npu", torch.float32): ALL - {"moe_permute", "moe_unpermute", "moe_sum"},
    ("cuda", torch.bfloat16): ALL - {"gate_up"},
    ("cuda", torch.float32): {"full_attention", "rms_norm", "rotary", "swiglu", "moe_permute", "moe_unpermute"},
}


@pytest.fixture(params=[pytest.param("npu", marks=pytest.mark.npu), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    forget_selection(monkeypatch)
    try:
        return pick_device(request.param)
    except InputError:
        pytest.skip(f"torch sees no {request.param}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_fused_kernel_agrees_with_the_reference(device, dtype):
    verdicts = select_kernels(device, dtype, KernelOptions(), ExampleSizes(hidden=512, inner=256), EVERY)
    assert not any(verdict.faulty for verdict in verdicts), verdicts
    assert {verdict.operator for verdict in verdicts if verdict.fused} & ALL == FUSED[device.kind, dtype], verdicts


def test_more_chains_than_one_call_takes(device):
    paths = [np.array([0]), *(np.array([0, row]) for row in range(1, 1100))]
    q, k, v = torch.randn(3, len(paths), 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    placed = [x.to(device.torch) for x in (q, k, v)]
    found = chain_attention(*placed, group_chains([1] * len(paths), paths, device.torch), 0.25).cpu().float()
    q, k, v = q.float(), k.float(), v.float()
    own_share = torch.sigmoid(0.25 * (q * (k - k[0])).sum(-1, keepdim=True))  # a softmax of two
    torch.testing.assert_close(found, torch.lerp(v[0], v, own_share), atol=0.04, rtol=0)


def stock_gradients(folder, dtype):
    model = oracle.stock_model(folder, dtype)
    return oracle.gradients(model, oracle.cross_entropy(model, SAMPLES))


def device_gradients(folder, device, dtype, **train):
    learner = learner_for(folder, mesh=Mesh(device), model={"dtype": dtype}, train={"micro_tokens": 130, **train})
    gradients = accumulated(learner, [(sample,) for sample in SAMPLES], CrossEntropy())[1]
    return {name: gradient.cpu() for name, gradient in gradients.items()}


@pytest.mark.parametrize(("family", "recompute"), [("llama", False), ("qwen3", True), ("qwen3_moe", False)])
def test_float32_gradients_are_the_stock_models(tiny, device, family, recompute):
    found = device_gradients(tiny(family), device, "float32", recompute=recompute)
    oracle.assert_same_gradients(found, stock_gradients(tiny(family), torch.float32), tolerance=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_bfloat16_gradients_are_as_close_as_the_stock_models_in_bfloat16(tiny, device, family):
    # Each token takes every expert, or rounding would change the routing.
    folder = tiny(family, num_experts_per_tok=4) if family == "qwen3_moe" else tiny(family)
    exact, rough = stock_gradients(folder, torch.float32), stock_gradients(folder, torch.bfloat16)
    stock_error = max((rough[name] - gradient).norm() / gradient.norm() for name, gradient in exact.items())
    oracle.assert_same_gradients(device_gradients(folder, device, "bfloat16"), exact, tolerance=2 * stock_error)


def train(folder, name, rows, recipe, *overrides):
    """Runs `jumar train` on one device, and returns the metrics."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"data": {"train": str(folder / "rows.jsonl")}}))
    arguments = [str(folder / "recipe.yaml"), f"output={folder / name}", "parallel.devices=1", *overrides]
    result = CliRunner().invoke(app, ["train", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


CHATS = [
    {"messages": [{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": "12345678"[:n]}]}
    for n in range(1, 9)
]


def sft(model, device, **train):
    return {
        "task": "sft",
        "device": device.kind,
        "model": {"path": str(model)},
        "train": {"steps": 3, "batch_size": 4, **train},
        "optimizer": {"lr": 0.001},
    }


def test_a_resumed_and_exported_job_is_the_cpus(tiny, device, tmp_path):
    recipe, exact = sft(tiny("qwen3_moe"), device), ("model.dtype=float32", "model.export_dtype=float32")
    expected = train(tmp_path, "cpu", CHATS, recipe, *exact, "device=cpu")
    train(tmp_path, "run", CHATS, recipe, *exact, "train.steps=2")
    found = train(tmp_path, "run", CHATS, recipe, *exact)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], rel=1e-3)
    first, on_cpu, exported = (
        torch.nn.utils.parameters_to_vector(oracle.stock_model(folder).parameters())
        for folder in (tiny("qwen3_moe"), tmp_path / "cpu/model", tmp_path / "run/model")
    )
    assert (exported - on_cpu).norm() < 0.02 * (on_cpu - first).norm()


def test_deterministic_jobs_repeat_exactly(tiny, device, tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    recipe = sft(tiny("qwen3_moe"), device, deterministic=True)
    first, second = (train(tmp_path, name, CHATS, recipe) for name in ("first", "second"))
    assert [(line["loss"], line["grad_norm"]) for line in first] == [
        (line["loss"], line["grad_norm"]) for line in second
    ]


def test_reinforcement_learning_with_the_built_in_sampler(tiny, device, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return sum(map(ord, response)) % 7 / 7\n")
    recipe = sft(tiny(), device, steps=2, batch_size=2) | {
        "task": "rlvr",
        "reward": f"{tmp_path}/reward.py:reward",
        "rollout": {"engine": "torch", "group_size": 4, "max_new_tokens": 6},
    }
    rows = [{"prompt": f"Say {n}.", "ground_truth": str(n)} for n in range(4)]
    metrics = train(tmp_path, "run", rows, recipe)
    assert [line["step"] for line in metrics] == [1, 2]
    assert all(line["logprob_gap"] < 0.05 and 0 < line["grad_norm"] < math.inf for line in metrics)


def test_a_profiled_step_leaves_a_trace(tiny, device, tmp_path):
    train(tmp_path, "run", CHATS, sft(tiny(), device), "profile.steps=[2]")
    assert json.loads((tmp_path / "run/profile/step-2-rank-0.json").read_text())
