"""The memory that `jumar plan` predicts, beside what real CPU runs take. Linux only.

    python benchmarks/memory.py [CASE...]

Each case is `jumar train` in a process of its own, for two steps of two micro-batches, on a random model and on
samples that are all as long as the recipe allows.
"""

import json
import multiprocessing
import os
import random
import string
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

from jumar.diagnose.plan.plan import make_plan
from jumar.recipe.load import load_recipe

sys.path.insert(0, str(Path(__file__).parents[1]))


def decoder(hidden, layers, vocabulary=4096, **more):
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": max(hidden // 256, 1), "head_dim": 64}
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    return sizes | heads | {"vocab_size": vocabulary, "initializer_range": 0.02} | more


SMALL, MEDIUM, LARGE = decoder(256, 8), decoder(512, 10, 16_384), decoder(1024, 10, 16_384)
MIXTURE = decoder(256, 8, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=128)
HYBRID = decoder(256, 4, linear_key_head_dim=64, linear_value_head_dim=64, layer_types=None)
HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
WAN = {"num_attention_heads": 4, "attention_head_dim": 64, "ffn_dim": 1024, "num_layers": 6, "text_dim": 64}
PPO = "task=rlvr reward=choice data.train=prompts.jsonl rollout.group_size=4 rollout.max_new_tokens=208"
PPO += " train.micro_tokens=1024"
# The family, its sizes, the tokens of a sample, and further keys.
CASES = {
    "empty": ("qwen3", decoder(64, 1, 288), 16, []),
    "small": ("qwen3", SMALL, 1536, []),
    "medium": ("qwen3", MEDIUM, 384, []),
    "large": ("qwen3", LARGE, 64, []),
    "recomputed": ("qwen3", decoder(256, 6), 2048, ["train.recompute=true"]),
    "lora": ("qwen3", MEDIUM, 384, ["model.lora.rank=16"]),
    "bfloat16": ("qwen3", SMALL, 1024, ["model.dtype=bfloat16"]),
    "fsdp2": ("qwen3", MEDIUM, 128, ["parallel.devices=2", "train.batch_size=4"]),
    "ppo": ("qwen3", SMALL, 256, [*PPO.split(), "algorithm={name: ppo, entropy: 0.01, kl: {weight: 0.1}}"]),
    "moe": ("qwen3_moe", MIXTURE, 1024, []),
    "qwen3.5": ("qwen3_5", HYBRID, 2048, []),
    "wan": ("wan", WAN, 2048, []),
}


def write_job(folder, family, sizes, tokens):
    import torch

    train = {"steps": 2, "batch_size": 2, "micro_tokens": tokens, "save_every": 0}
    recipe = {"output": "run", "device": "cpu", "model": {"path": "model"}, "train": train, "tracking": {"to": []}}
    if family == "wan":
        from diffusers import WanTransformer3DModel

        WanTransformer3DModel(**sizes).save_pretrained(folder / "model")
        (folder / "clips").mkdir()
        for number in range(4):
            clip = {
                "latents": torch.randn(16, tokens // 256, 32, 32),
                "prompt_emb": {"context": torch.randn(1, 512, 64)},
            }
            torch.save(clip, folder / f"clips/{number}.mp4.tensors.pth")
        (folder / "clips/metadata.csv").write_text("video\n" + "".join(f"{n}.mp4.tensors.pth\n" for n in range(4)))
        clips = {"sizes": ["256x256"], "frames": [4 * (tokens // 256) - 3], "caption_dropout": 0}
        recipe |= {"task": "diffusion", "data": {"train": "clips"}, "diffusion": clips}
    else:
        from tests.support import models, vision

        if family == "qwen3_5":
            vision._TOWER["out_hidden_size"] = sizes["hidden_size"]
        (vision.save_tiny_vision if family == "qwen3_5" else models.save_tiny)(folder / "model", family, **sizes)
        letters = random.Random(0)
        texts = ("".join(letters.choices(string.ascii_letters, k=tokens - 2)) for _ in range(8))  # and BOS and EOS
        (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        prompts = ({"prompt": f"Is {number} A?", "ground_truth": "A"} for number in range(8))
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
        recipe |= {"task": "pretrain", "data": {"train": "rows.jsonl", "max_length": tokens}}
    (folder / "job.yaml").write_text(yaml.safe_dump(recipe))


def peak_of_a_run(folder, overrides):
    """The highest resident set of any of its processes, in bytes."""
    command = [sys.executable, "-m", "jumar", "train", "job.yaml", *overrides]
    with (folder / "log").open("w") as log:
        run = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, run.returncode, usage = os.wait4(run.pid, 0)
    assert run.returncode == 0, (folder / "log").read_text()
    return 1024 * usage.ru_maxrss


def compare(name):
    family, sizes, tokens, overrides = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Elsewhere, since a child's peak starts from its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            process.submit(write_job, folder, family, sizes, tokens).result()
        plan = make_plan(load_recipe(folder / "job.yaml", [*overrides, f"model.path={folder / 'model'}"]))
        planned, measured = plan["memory"]["host"] // plan["hardware"]["devices"], peak_of_a_run(folder, overrides)
    size = plan["parameters"]["policy"]["count"] / 1e6
    print(
        f"{name:<11}{size:5.0f}M {tokens:6} {planned >> 20:8} {measured >> 20:8} {planned / measured:5.2f}", flush=True
    )


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(["tests.support.vision", "diffusers"])
    print(f"{'MiB a rank':<18}tokens  planned measured ratio")
    for case in sys.argv[1:] or CASES:
        compare(case)
