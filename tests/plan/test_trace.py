"""`jumar plan --trace`, against a real run and against sums worked by hand."""

import gc
import json
import runpy
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from jumar.devices.hardware import GIB, hardware_named
from jumar.diagnose.trace import command
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.recipe.load import load_recipe, overridden, validate
from jumar.recipe.tasks import TASKS
from jumar.types import Batch, Sample
from tests.plan.published import CONFIGS, save_config
from tests.support.rig import learner_for
from tests.support.vision import save_tiny_vision

JOBS = runpy.run_path(Path(__file__).parents[2] / "benchmarks/scale/jobs.py")
SIZES = {
    "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 16, "num_attention_heads": 4,
    "num_key_value_heads": 2,
}  # fmt: skip
DENSE = SIZES | {"model_type": "qwen3", "vocab_size": 1024, "tie_word_embeddings": False}
MIXTURE = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WAN = CONFIGS["Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"] | {"num_layers": 2}
BLOCK = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 192  # its matrices' weights
NORMS, HEAD = 2 * 64 + 2 * 16, 1024 * 64
PARAMETERS = 2 * (BLOCK + NORMS) + 2 * HEAD + 64


@pytest.fixture(scope="module")
def process():
    with command.tracing_process() as process:
        yield process


@pytest.fixture
def trace(process, tmp_path):
    """Of a model's folder or config, with settings by recipe key. Each of two devices has one sample of 64 tokens."""

    def traced(model, settings=None, hardware="a2", run=command.traced_plan):
        folder = save_config(tmp_path / "model", model) if isinstance(model, dict) else model
        fields = {"task": "sft", "model.path": str(folder), "data.train": "absent.jsonl", "data.max_length": 64}
        fields |= {"train.batch_size": 2, "parallel.devices": 2, "parallel.keep_gathered": False}
        fields |= {f"parallel.{key}": 1 for key in ("sequence", "expert", "replicas")} | (settings or {})
        recipe = validate(overridden({}, fields.items()))
        return process.submit(run, recipe, hardware_named(hardware)).result()["trace"]

    return traced


@pytest.mark.parametrize(
    "family, more, recompute",
    [("qwen3", {}, False), ("qwen3", {}, True), ("qwen3_moe", {"moe_intermediate_size": 96}, False)],
)
def test_the_peak_is_that_of_a_real_step(trace, tiny, family, more, recompute):
    folder, train = tiny(family, **SIZES | more), {"recompute": recompute, "micro_tokens": 512}
    tokens = np.random.default_rng(0).integers(3, 250, (2, 512), dtype=np.int32)
    batch = Batch([(Sample(row, np.arange(512) > 0),) for row in tokens])
    learner = learner_for(folder, train=train)
    state = 3 * sum(master.nbytes for master in learner.runners["policy"].backend.masters.values())
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        learner.step(batch, CrossEntropy(), 1)
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    real = state + max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

    settings = {f"train.{key}": value for key, value in train.items()} | {"data.max_length": 512, "parallel.devices": 1}
    assert trace(folder, settings, "cpu")["peak_gib"] * GIB == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize("hardware", ["a2", "h100"])
def test_flops_bytes_and_state_are_those_worked_by_hand(trace, hardware):
    found = trace(DENSE, {"train.batch_size": 10, "train.micro_tokens": 64}, hardware)
    forward = 2 * 64 * 2 * BLOCK + 2 * 63 * HEAD + 2 * 4 * 64 * (64 * 65 // 2)
    assert (found["passes"], found["ranks_busy"]) == (5, 1)
    assert found["tflop"] * 1e12 == pytest.approx(5 * 3 * forward, rel=0.001)
    assert found["work_ratio"] == pytest.approx(1, abs=0.001)
    # A pass gathers the blocks twice and the rest once, in bfloat16, and scatters float32 gradients. Half is remote.
    moved = (2 * PARAMETERS + 2 * 2 * (BLOCK + NORMS) + 4 * PARAMETERS) / 2
    assert found["gb_moved"] * 1e9 == pytest.approx(5 * moved, rel=0.001)
    state = [found["gib_by_part"][part] * GIB for part in ("weights", "gradients", "optimizer")]
    assert state == pytest.approx([2 * PARAMETERS, 2 * PARAMETERS, 4 * PARAMETERS], rel=0.01)
    assert found["host_waits"] == 3  # the losses, the gradient's norm and the optimiser; none in a pass


@pytest.mark.parametrize("settings", [{}, {"parallel.backend": "ddp"}], ids=["fsdp2", "ddp"])
def test_muon_keeps_one_moment_of_a_matrix(trace, settings):
    found = trace(DENSE, settings | {"optimizer": "muon", "model.from_scratch": True})
    moments = (2 * PARAMETERS - 2 * BLOCK) * (4 if settings else 2)
    assert found["gib_by_part"]["optimizer"] * GIB == pytest.approx(moments, rel=0.01)
    assert found["host_waits"] == 3 and found["work_ratio"] == pytest.approx(1, abs=0.001)


def test_recomputed_experts_wait_once_a_layer(trace):
    found = trace(MIXTURE, {"parallel.expert": 2, "train.recompute": True})
    assert found["host_waits"] == 3 + 1 + 2  # with the experts' load, and each layer's routes
    assert found["work_ratio"] > 1.1 and found["gb_by_part"]["tokens"] > 0


@pytest.mark.parametrize("task", TASKS)
def test_every_task_traces_with_adapters_and_sequence_parallelism(trace, task):
    spec, settings = TASKS[task], {"task": task, "model.lora.rank": 4, "parallel.sequence": 2}
    settings |= {"rollout.max_new_tokens": 16, "rollout.group_size": 2, "algorithm": "ppo"} if spec.is_rl else {}
    settings |= {"env": "sokoban"} if spec.has_env else {}
    found = trace(WAN if spec.is_video else DENSE, settings)
    assert 0 < found["gib_by_part"]["optimizer"] < found["gib_by_part"]["weights"] < found["peak_gib"]
    assert found["gb_by_part"]["tokens"] > 0 and 1 <= found["work_ratio"] < 1.34


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel.backend": "ddp"},
        {"parallel.devices": 4, "parallel.replicas": 2, "train.batch_size": 4},
        {"parallel.offload": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_layout_changes_the_state_and_not_the_arithmetic(trace, settings):
    found = trace(DENSE, settings)
    share = 0 if "parallel.offload" in settings else 1 if "ddp" in settings.values() else 0.5
    assert found["gib_by_part"]["optimizer"] * GIB == pytest.approx(8 * PARAMETERS * share, rel=0.01)
    assert found["work_ratio"] == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize(
    "settings",
    [
        {"teacher.top_k": 8, "teacher.divergence": "adaptive_kl", "parallel.sequence": 2},
        {"placement.teacher": 2, "parallel.devices": 3},
        {"task": "rlvr", "rollout.max_new_tokens": 16, "rollout.group_size": 2},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_teacher_is_traced_and_stays_within_the_plan(trace, tmp_path, settings):
    taught = {"teacher.path": str(save_config(tmp_path / "teacher", DENSE | {"hidden_size": 256}))}
    found = trace(DENSE, taught | settings)
    assert found["gib_by_part"]["weights"] * 2**30 >= 4 * PARAMETERS / 2 + 2 * 1024 * 256  # the teacher, or its head
    assert found["peak_gib"] <= found["planned_gib"]


def test_later_updates_count_though_they_do_not_run(trace):
    settings = {"task": "rlvr", "rollout.max_new_tokens": 63, "rollout.group_size": 2, "train.share_prefixes": False}
    two, five = (trace(DENSE, settings | {"algorithm.passes": passes}) for passes in (2, 5))
    # One forward pass gives the old log-probabilities, and an update costs three.
    assert five["tflop"] / two["tflop"] == pytest.approx((1 + 3 * 5) / (1 + 3 * 2), rel=0.001)


def test_pictures_pass_the_tower_of_a_hybrid_model(trace, tmp_path):
    save_tiny_vision(folder := tmp_path / "vision", "qwen3_5_moe")
    frozen, trained = (trace(folder, {"model.freeze": freeze, "parallel.expert": 2}) for freeze in (["visual"], []))
    assert "picture" in frozen["samples"] and frozen["tflop"] < trained["tflop"]


def test_the_command_reads_the_data_and_names_what_helps(job, process, monkeypatch, capsys):
    capsys.readouterr()  # saving the first tiny model imports DeepSpeed, which prints
    monkeypatch.setattr(command, "tracing_process", lambda: nullcontext(process))
    rows = job.rows([{"prompt": "a", "completion": "b" * length} for length in (200, 5)])
    parallel = {"devices": 2, "sequence": 1}
    job.recipe(task="sft", device="auto", data={"train": str(Path(rows).absolute())}, parallel=parallel)
    arguments = "plan", "job.yaml", "--trace", "--hardware", "a2"
    found = json.loads(job.command(*arguments, "--json"))["trace"]
    assert 0.5 < found["ranks_busy"] < 0.65 and "start of data.train" in found["samples"]
    assert found["ranks_busy_varied"] is None
    assert found["seconds"] == pytest.approx(sum(found["seconds_by_part"].values()))
    assert not Path("run").exists()

    large = save_config(Path("large").absolute(), CONFIGS["Qwen/Qwen3-8B"] | {"num_hidden_layers": 4})
    said = job.command(*arguments, f"model.path={large}", "train.recompute=true")
    assert "What would help most: train.recompute=auto" in said and "The trace does not include:" in said
    assert "The model's tokenizer can't be loaded" in said
    Path("loss.py").write_text("def masked(logprobs):\n    return -logprobs / len(logprobs[logprobs < 0])\n")
    assert "depends on values" in job.command(*arguments, f"objective={Path.cwd()}/loss.py:masked", status=2)
    assert "parallel.backend=fsdp2" in job.command(*arguments, "parallel.backend=deepspeed", status=2)
    assert "config.json" in job.command(*arguments, f"model.path={Path.cwd()}", status=2)


def test_qwen3_8b_on_64_devices_keeps_its_counted_figures(process, tmp_path):
    recipe = JOBS["recipe_of"]("a", "8b", tmp_path)
    found = process.submit(command.traced_plan, recipe, hardware_named("a2")).result()["trace"]
    assert found["fits"] and 1 <= found["planned_gib"] / found["peak_gib"] <= 1.15
    useful_seconds = found["tflop"] * 1e12 / found["work_ratio"] / JOBS["USEFUL_FLOPS"]
    assert found["gb_by_part"]["weights"] / useful_seconds <= 15
    assert found["work_ratio"] <= 1.25


def in_every_layer(recipe, hardware):
    with patch("jumar.diagnose.trace.replay.Replayer.installed", lambda *_: nullcontext()):
        return command.traced_plan(recipe, hardware)


@pytest.mark.parametrize("recompute", [False, True])
def test_replayed_layers_count_as_traced_ones(trace, tmp_path, recompute):
    save_tiny_vision(folder := tmp_path / "vision", "qwen3_5_moe")
    settings = {"parallel.expert": 2, "train.recompute": recompute, "data.max_length": 256}
    trace(folder, settings)  # a process's first trace also makes attention's mask, which is then kept
    replayed, traced = trace(folder, settings), trace(folder, settings, run=in_every_layer)
    for key in ("peak_gib", "tflop", "gb_moved", "host_waits", "launches"):
        assert replayed[key] == pytest.approx(traced[key], rel=0.02), key


@pytest.mark.parametrize("lora", [None, {"rank": 2, "train_tokens": [5]}], ids=["gradient", "copy"])
def test_the_plan_allows_for_a_large_head(trace, lora):
    wide = CONFIGS["Qwen/Qwen3-8B"] | {"vocab_size": 262_144, "num_hidden_layers": 2}
    found = trace(
        wide, {"parallel.devices": 1, "data.max_length": 4096, "train.micro_tokens": 4096, "model.lora": lora}
    )
    assert 1 <= found["planned_gib"] / found["peak_gib"] <= 1.15


@pytest.mark.parametrize("name", ["wan2.1_i2v_14b", "qwen3_30b_a3b_sft", "sokoban_qwen2.5_0.5b_a2"])
def test_a_shipped_recipe_stays_within_its_plan(process, tmp_path, name):
    recipe = load_recipe(Path(__file__).parents[2] / f"recipes/{name}.yaml")
    model = recipe.model.model_copy(update={"path": str(save_config(tmp_path, CONFIGS[recipe.model.path]))})
    plan = process.submit(command.traced_plan, recipe.model_copy(update={"model": model}), hardware_named("a2"))
    found = plan.result()["trace"]
    assert found["fits"] and found["peak_gib"] <= found["planned_gib"]
    assert (found["uneven_routing_gib"] > 0) == ("a3b" in name)
    assert found["ranks_busy"] >= 0.9 and (found["ranks_busy_varied"] or 1) >= 0.9
