"""`jumar plan`, and the short form that a run prints."""

import json
import os
import re
import threading
from pathlib import Path

import pytest

from jumar.diagnose.plan.announcement import announce
from jumar.learner import planned_models as models
from jumar.parallel.placement import place_roles
from jumar.recipe.engines import VLLM
from jumar.recipe.load import load_recipe
from tests.plan.published import CONFIGS, save_config

ROOT, GIB = Path(__file__).parents[2], 1 << 30
EIGHT_B, MIXTURE = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B"


@pytest.fixture(autouse=True)
def published(job, monkeypatch):
    """Folders stand in for the hub's models, and no hub is asked."""
    for name, fields in CONFIGS.items():
        save_config(Path(name), fields)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    job.recipe(task="sft", device="auto", model={"path": EIGHT_B}, data={"train": "absent.jsonl"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/**/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_fits_the_hardware_that_it_names(job, plan, path):
    header = path.read_text().partition("\ntask:")[0]
    if named := re.search(r"(\d+|one) (?:devices?|NPUs) of (\d+) GB", header):
        devices, options = int(named[1].replace("one", "1")), ["--hardware", f"{named[2]}GB"]
        options += ["parallel.devices=1"] * (devices == 1)
    else:
        devices, options = (8, ["--hardware", "a2"]) if "Atlas A2" in header else (1, ["--hardware", "cpu"])
    planned = plan(*options, recipe=path)
    assert planned["hardware"]["devices"] == devices
    if options[1] == "cpu":  # whose size is this machine's
        assert max(phase["least"] for phase in planned["memory"]["device"].values()) < 4 * GIB
    else:
        assert planned["fits"]
    assert "A step: " in job.command("plan", path)


def test_qwen3_8b_on_eight_devices_worked_by_hand(plan):
    sizes = ["data.max_length=8192", "train.batch_size=128", "train.recompute=true"]
    count, planned = 8_190_735_360, plan("--hardware", "a2", *sizes)
    memory, training = planned["memory"], planned["memory"]["device"]["training"]
    assert planned["parameters"] == {"policy": {"count": count, "trained": count}}
    assert [training[part] for part in ("weights", "gradients", "optimizer")] == [count // 2, count // 2, count]
    assert (memory["checkpoint"], memory["export"]) == (12 * count, 2 * count)
    assert 24 * count < memory["host"] - 8 * memory["data"] < 24 * count + 8 * GIB  # pinned, and so rounded up
    assert (planned["micro_tokens"], planned["step"]["micro_batches"]) == (16_384, 128 // 8 // 2)


def test_on_a_cpu_only_flat_backends_copy_a_checkpoint(plan):
    """Weights and moments take 12 bytes a parameter, gradients 4, and the copy 12 more."""
    save_config(Path("small-head"), CONFIGS[EIGHT_B] | {"vocab_size": 1024})  # so that buffers add little
    job = "--hardware", "cpu", "model.path=small-head", "data.max_length=16", "train.batch_size=2", "parallel.devices=2"
    in_place, copied = (plan(*job, f"parallel.backend={name}") for name in ("fsdp2", "fsdp1"))
    count = copied["parameters"]["policy"]["count"]
    assert 16 * count < in_place["memory"]["host"] < 24 * count < copied["memory"]["host"]


def test_the_roles_of_ppo_and_the_cache_of_vllm(plan):
    rl = ["task=rlvr", "algorithm={name: ppo, kl: {weight: 0.1}}", "rollout.tensor_parallel=2", "--hardware", "a2"]
    shared, apart = plan(*rl), plan(*rl, "placement={trainer: 0-15, sampler: 16-19, reference: 20}")
    count = shared["parameters"]["reference"]["count"]
    assert shared["parameters"]["critic"]["trained"] == count - 151_936 * 4096 + 4096
    assert shared["roles"] == {"trainer": list(range(8)), "sampler": list(range(8))}
    assert (apart["hardware"]["devices"], apart["roles"]["reference"]) == (24, [20])
    assert "reference" in shared["memory"]["device"]["training"].keys() - apart["memory"]["device"]["training"].keys()
    assert apart["memory"]["device"]["scoring"]["reference"] == 2 * count
    for planned, share in ((shared, 0.8), (apart, 0.9)):
        sampling = planned["memory"]["device"]["sampling"]
        assert sampling["weights"] == count and sampling["total"] == pytest.approx(share * 60.96 * GIB)
        one_sample = 4096 * 36 * 2 * 4 * 128 * 2  # tokens, layers, keys and values, half the heads, their size, bytes
        assert sampling["least"] == sampling["weights"] + sampling["activations"] + one_sample
    assert "reference" not in plan(*rl, "model.lora={rank: 8}")["parameters"]


def test_data_parallel_ranks_divide_only_the_experts(plan):
    rollout = "rollout={tensor_parallel: 2, vllm: {data_parallel_size: 4}}"
    planned = plan("task=rlvr", f"model.path={MIXTURE}", rollout, "parallel.devices=64", "--hardware", "a2")
    count, experts = planned["parameters"]["policy"]["count"], 48 * 128 * 3 * 2048 * 768
    assert planned["memory"]["device"]["sampling"]["weights"] == 2 * (experts // 8 + (count - experts) // 2)


@pytest.mark.parametrize(("sampler", "taken"), [("0-7", 4 * GIB), ("8-15", 0)])
def test_a_sleeping_engine_leaves_the_trainer_less_memory(sampler, taken):
    recipe = load_recipe(Path("job.yaml"), ["task=rlvr", f"placement={{trainer: 0-7, sampler: {sampler}}}"])
    placement = place_roles(recipe, "npu", VLLM, 2, 16)
    assert models.taken_beside_trainer(recipe, {}, placement, "npu", 60 * GIB) == taken


def test_a_critic_apart_is_sharded_over_its_own_devices(job, plan):
    ppo = ["task=rlvr", "algorithm.name=ppo", "placement={trainer: 0-7, critic: 8-11}", "--hardware", "a2"]
    planned = plan(*ppo)
    device, counts = planned["memory"]["device"], {role: own["count"] for role, own in planned["parameters"].items()}
    assert planned["roles"]["critic"] == [8, 9, 10, 11] and "critic" not in device["training"]
    assert (device["training"]["optimizer"], device["critic"]["optimizer"]) == (counts["policy"], 2 * counts["critic"])
    assert planned["memory"]["checkpoint"] == 12 * sum(counts.values())
    own = 36 * counts["policy"]  # a checkpoint's copy, rounded up, and what makes way for vLLM
    assert own < planned["memory"]["host"] < own + 10 * GIB  # the critic is on another machine
    assert plan(*ppo, "placement={trainer: 0-3, critic: 4-7}")["memory"]["host"] > own + 12 * counts["critic"]


@pytest.mark.parametrize(
    "overrides, nearest",
    [
        ("parallel.backend=ddp", "parallel.backend=fsdp2"),
        ("parallel={backend: deepspeed, zero_stage: 1}", "parallel.zero_stage=3"),
        ("parallel.replicas=8", "parallel.replicas=1"),
        ("train.recompute=false data.max_length=8192 parallel.sequence=1", "train.recompute=auto"),
        ("train.micro_tokens=131072 train.batch_size=512", "train.micro_tokens=auto"),
        ("data.max_length=131072 parallel.sequence=1", "parallel.sequence=2"),
        ("task=rlvr rollout.vllm.gpu_memory_utilization=0.1", "rollout.vllm.gpu_memory_utilization=0.8"),
        (f"task=rlvr reward={{name: judge, model: {EIGHT_B}}}", "rollout.vllm.gpu_memory_utilization=0.6"),
        (f"model.path={MIXTURE}", "parallel.offload=true"),
        (f"model.path={MIXTURE} task=rlvr parallel.devices=16", "rollout.tensor_parallel=2"),
        (
            f"model.path={MIXTURE} model.config.num_hidden_layers=160 task=rlvr rollout.tensor_parallel=8 "
            "placement={trainer: 0-7, sampler: 8-15}",
            "parallel.devices=32 placement.trainer=0-15 placement.sampler=16-31 parallel.offload=true",
        ),
    ],
)
def test_the_nearest_layout_is_named_and_fits(plan, overrides, nearest):
    arguments = [*re.split(r" (?=[\w.]+=)", overrides), "--hardware", "a2"]
    planned = plan(*arguments)
    assert planned["fits"] is False and planned["nearest"] == nearest.split()
    assert plan(*arguments, *planned["nearest"])["fits"]


def test_128k_tokens_on_512_devices_and_what_fits_nowhere(job, plan):
    long = [f"model.path={MIXTURE}", "data.max_length=131072", "parallel={devices: 512, sequence: 8, expert: 16}"]
    planned = plan(*long, "train.batch_size=128", "--hardware", "a3")
    assert planned["fits"] and planned["step"]["micro_batches"] == 2
    assert "not fit in any layout on up to 512" in job.command("plan", "job.yaml", "--hardware", "2GB")


def test_a_machine_whose_cpu_is_too_small_plans_for_a2(plan, monkeypatch, job):
    monkeypatch.setattr("jumar.devices.hardware.machine_memory", lambda: 8 * GIB)
    monkeypatch.setattr("jumar.diagnose.plan.plan.accelerators", lambda kind: 0)
    monkeypatch.setattr("jumar.devices.ascend_env.present", lambda: False)
    assert plan()["hardware"]["name"] == "a2" and "no accelerator" in plan()["notes"][-1]
    assert plan(f"model.path={job.model}")["hardware"]["name"] == "cpu"
    assert plan("device=cpu")["fits"] is False
    assert plan("device=cuda")["hardware"]["name"] == "h100"


@pytest.mark.parametrize(
    "text, words",
    [
        (None, "config.json"),
        ("{", "Can't read"),
        ("[]", "type 'None'"),
        ('{"model_type": "t5"}', "type 't5'"),
        (json.dumps(CONFIGS[EIGHT_B] | {"hidden_size": -1}), "impossible sizes"),
        (json.dumps(CONFIGS[EIGHT_B] | {"num_hidden_layers": 10**9}), "num_hidden_layers"),
        (json.dumps(CONFIGS[MIXTURE] | {"num_experts": None}), "num_experts"),
    ],
    ids=range(7),
)
def test_without_a_usable_config_it_gives_the_rest_and_says_so(job, plan, text, words):
    file = Path(EIGHT_B, "config.json")
    file.unlink() if text is None else file.write_text(text)
    planned = plan("task=rlvr", "train.micro_tokens=4096", "--hardware", "a2")
    assert planned["memory"] is planned["fits"] is None and words in planned["notes"][0]
    assert (planned["step"]["responses"], planned["step"]["micro_batches"]) == (128, 16)
    assert "Cannot estimate memory" in job.command("plan", "job.yaml")


def test_a_hub_is_asked_for_the_config_alone_and_not_waited_for(plan, monkeypatch):
    asked, never = [], threading.Event()
    monkeypatch.setattr(models, "fetch", lambda name, hub, files: asked.extend(files) or Path(EIGHT_B))
    assert plan("model.path=nobody/nothing")["fits"] and all(file.endswith("config.json") for file in asked)
    monkeypatch.setattr(models, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(models, "fetch", lambda *_: never.wait())
    assert "did not answer" in plan("model.path=nobody/nothing")["notes"][0]
    never.set()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--hardware", "tpu"], "Choose a2, a3, 950, h100 or cpu"),
        (["--hardware", "0GB"], "as in 32GB"),
        (["parallel={devices: 24, sequence: 3}"], "attention heads, 32"),
        (["parallel.devices=999999999"], "up to 65536 devices"),
        (["task=rlvr", "parallel.devices=3", "rollout.tensor_parallel=3"], "the model's 32 heads"),
        (["task=rlvr", "rollout.vllm.gpu_memory_utilization=most"], "gpu_memory_utilization"),
        (["model.freeze=[visual]"], "'visual' matches nothing"),
    ],
)
def test_what_can_never_run_is_refused(job, arguments, words):
    assert words in job.command("plan", "job.yaml", *arguments, status=2)


@pytest.mark.parametrize(
    "variables, lines",
    [
        ({}, 1),  # one CPU process names its memory once it has read the data
        ({"NNODES": "2", "NODE_RANK": "0"}, 2),
        ({"NNODES": "2", "NODE_RANK": "1"}, 0),
        ({"WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}, 2),
        ({"WORLD_SIZE": "4", "RANK": "2", "LOCAL_RANK": "0"}, 0),
        ({"RAY_ADDRESS": "127.0.0.1:1"}, 1),
        ({"NNODES": "many"}, 0),
    ],
    ids=str,
)
def test_the_short_form_is_said_once_a_job_and_never_raises(monkeypatch, caplog, variables, lines):
    monkeypatch.setattr(os, "environ", os.environ | variables | {"MASTER_ADDR": "127.0.0.1"})
    announce(load_recipe(Path("job.yaml"), ["device=cpu"]))
    assert len(caplog.messages) == lines


def test_the_short_form_counts_the_npus_that_are_visible(monkeypatch, caplog, tmp_path):
    for number in range(8):
        (tmp_path / f"davinci{number}").touch()
    monkeypatch.setattr("jumar.devices.ascend_env.DEVICE_FOLDER", tmp_path)
    for visible in ("0,1,2,3", "0,1"):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
        announce(load_recipe(Path("job.yaml")))
    assert ["may not fit" in line for line in caplog.messages if "a device" in line] == [False, True]
    announce(load_recipe(Path("job.yaml"), ["model.path=nobody/nothing"]))
    assert caplog.messages[-1].startswith("A step: 16 rows")
