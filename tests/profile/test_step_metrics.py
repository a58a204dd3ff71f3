import math
import time

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from jumar.data.loader import DataLoader
from jumar.devices.device import known_tflops
from jumar.kernels.matmul import matmul
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.rollout.dump import RolloutDump
from jumar.trainer import train
from jumar.trainer.reporting import Reporter
from jumar.trainer.train import Trainer
from tests.support import oracle, vision
from tests.support.media import save_picture
from tests.support.ranks import mesh_for
from tests.support.rig import branching_samples, learner_for, sample_of
from tests.support.templates import assistant, one_sample, user
from tests.support.workers import settings


def counted(folder, samples, backward=True, **blocks):
    runner = learner_for(folder, **blocks).runners["policy"]
    (runner.accumulate if backward else runner.evaluate)([(sample,) for sample in samples], CrossEntropy())
    return runner.timer.flops


def products_with_weights(counter):
    return sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if op.__name__ in ("mm", "addmm"))


def attention(config, pairs):
    return 4 * pairs * config.num_attention_heads * config.head_dim * config.num_hidden_layers


@pytest.mark.parametrize(("family", "freeze"), [("qwen3", []), ("qwen3_moe", []), ("qwen3", ["mlp"])])
def test_arithmetic_is_what_torch_counts_in_the_stock_model(tiny, family, freeze):
    sample, stock = sample_of(range(3, 13), range(20, 40)), oracle.stock_model(tiny(family))
    stock.config._experts_implementation = "eager"
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(not any(part in name for part in freeze))
    with FlopCounterMode(display=False) as counter:
        stock(torch.from_numpy(sample.tokens).long()[None], logits_to_keep=20).logits.sum().backward()
    expected = products_with_weights(counter) + 3 * attention(stock.config, 30 * 31 // 2)
    assert counted(tiny(family), [sample], model={"freeze": freeze}) == expected
    assert counted(tiny(family), [sample], model={"freeze": freeze}, train={"recompute": True}) == expected


def test_a_shared_prefix_counts_once_and_a_forward_pass_a_third(tiny):
    first, second = sample_of(range(3, 13), [20, 21, 22]), sample_of(range(3, 13), [30, 31])
    stock = oracle.stock_model(tiny())
    body = sum(weight.numel() for weight in stock.model.layers.parameters() if weight.ndim == 2)
    # 15 tokens; 4 of them are followed by a target; the second answer's two tokens see 11 and 12 keys.
    forward = 2 * 15 * body + 2 * 4 * stock.lm_head.weight.numel() + attention(stock.config, 13 * 14 // 2 + 11 + 12)
    assert counted(tiny(), [first, second], backward=False) == forward
    assert counted(tiny(), [first, second]) == 3 * forward
    assert counted(tiny(), [first, second], train={"share_prefixes": False}) > 4.5 * forward


def on_ranks(folder, count, **parallel):
    return counted(folder, branching_samples()[:count], mesh=mesh_for(**parallel), train={"share_prefixes": False})


@pytest.mark.parametrize(("count", "parallel"), [(8, {}), (8, {"sequence": 2}), (1, {})])
def test_the_layout_does_not_change_the_arithmetic(tiny, ranks, count, parallel):
    alone = counted(tiny(), branching_samples()[:count], train={"share_prefixes": False})
    assert sum(ranks(2).run(on_ranks, tiny(), count, **parallel)) == alone


def test_every_step_logs_its_phases_speed_and_memory(job, monkeypatch):
    take = DataLoader.take
    monkeypatch.setattr(DataLoader, "take", lambda *args: time.sleep(0.1) or take(*args))
    rows = job.rows([{"text": "abcdefgh" * 4}])
    job.recipe(task="pretrain", data={"train": rows, "eval": rows}, train={"steps": 2, "batch_size": 1})
    assert "tokens/s" in job.train("profile.peak_tflops=0.5")
    for line in job.lines():
        phases = {name: value for name, value in line.items() if name.startswith("time/")}
        assert set(phases) == {f"time/{name}" for name in ("data", "pack", "forward_backward", "optimizer", "other")}
        assert sum(phases.values()) == pytest.approx(line["seconds"]) and phases["time/data"] >= 0.1
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        flops = counted(job.model, [sample_of([3], np.full(line["tokens"] - 1, 4))])
        assert line["mfu"] == pytest.approx(flops / line["seconds"] / 0.5e12) == 2 * line["tflops"]
        assert 0.1 < line["peak_memory_gib"] < 64
    assert ["between/eval" in line for line in job.lines()] == [True, True]


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("Ascend910B3", 354),
        ("Ascend910_9392", 354),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_peak_is_known_only_for_the_devices_that_have_it(name, peak):
    assert known_tflops(name) == peak


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_vision_towers_arithmetic_counts(tmp_path, monkeypatch, family):
    # So that every product with a weight is an `mm`, for torch's counter.
    monkeypatch.setattr(matmul, "fused", {})
    monkeypatch.setattr("jumar.kernels.few_rows._MOST_ROWS", 0)
    folder = vision.save_tiny_vision(tmp_path, family)
    picture = save_picture(tmp_path / "picture.png", 60, 100, 0)
    sample = one_sample(vision.chat_of(folder), [user("<image>What?", images=[picture]), assistant("Noise.")])
    learner = learner_for(folder)
    with FlopCounterMode(display=False) as counter:
        learner.runners["policy"].evaluate([(sample,)], CrossEntropy())
    config = learner.runners["policy"].backend.loader.config
    text, tower, length = config.text_config, config.vision_config, len(sample)
    recurrent = getattr(text, "layer_types", []).count("linear_attention")
    rest = 4 * (4 * len(sample.media[0])) ** 2 * tower.hidden_size * tower.depth
    rest += attention(text, length * (length + 1) // 2) // text.num_hidden_layers * (text.num_hidden_layers - recurrent)
    if recurrent:
        state = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        convolutions = sum(
            math.prod(shape)
            for name, shape in learner.runners["policy"].backend.loader.shapes.items()
            if "conv1d" in name
        )
        rest += length * (6 * state * recurrent + 2 * convolutions)
    assert learner.timer.flops == products_with_weights(counter) + rest


def test_a_video_models_arithmetic_is_what_torch_counts_in_diffusers(tmp_path):
    from diffusers import WanTransformer3DModel

    from tests.support import wan

    folder, clips = wan.save_pipeline(tmp_path, "i2v") / "transformer", wan.random_clips(tmp_path, "i2v")
    learner, recipe = wan.wan_learner(folder)
    objective, units = wan.noised(clips, recipe.diffusion)
    learner.runners["policy"].evaluate(units, objective)
    stock = WanTransformer3DModel.from_pretrained(folder).requires_grad_(False)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # whose products torch can count
        wan.stock_loss(stock, [clip for (clip,) in units])
    assert learner.timer.flops == counter.get_total_flops()


def test_the_logged_times_add_up_to_the_wall_clock(job, monkeypatch):
    """The dump, the evaluation and the export are slowed down, and must all be in some figure."""
    clock = []

    def slow(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: time.sleep(0.25) or original(*args, **more))

    for owner, name in (RolloutDump, "write"), (Reporter, "evaluation"), (train, "export"):
        slow(owner, name)
    start, finish = Trainer.__init__, Reporter.add_to_last_step
    monkeypatch.setattr(Trainer, "__init__", lambda *args: clock.append(time.perf_counter()) or start(*args))
    monkeypatch.setattr(Reporter, "add_to_last_step", lambda *args: clock.append(time.perf_counter()) or finish(*args))
    job.recipe(**settings(steps=3))
    job.train("data.eval=rows.jsonl")
    lines = job.lines()
    logged = sum(value for line in lines for name, value in line.items() if name == "seconds" or "between/" in name)
    assert logged == pytest.approx(clock[1] - clock[0], abs=0.2)
    assert all(line["time/dump"] >= 0.25 for line in lines)
    assert lines[-1]["between/eval"] >= 0.25 and lines[-1]["between/save"] >= 0.25
