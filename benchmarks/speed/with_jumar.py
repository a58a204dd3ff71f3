"""A workload under Jumar, with default settings, and the least work that it could have been done with."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from workloads import LR, TURNS

import jumar
from jumar.packing.tree import build_tree
from jumar.trainer.loop import run_steps

WORKLOADS = Path(__file__).with_name("workloads.py")


class Done(Exception):
    """Ends the run before its checkpoint and export, which the peers don't write either."""


def run(job):
    work, batches, peaks, models = job.workload, [], [], []
    recipe = {
        "task": work.task,
        "output": str(job.scratch / "run"),
        "device": job.device.kind,
        "model": {"path": job.model},
        "data": {"train": str(job.data / work.rows), "shuffle": False} if work.rows else {},
        "train": {"batch_size": work.batch, "steps": job.steps + 1, "share_prefixes": job.settings.get("share", True)},
        "optimizer": {"lr": LR},
        "parallel": {"devices": 1},
    }
    if work.new_tokens:
        sampling = {
            "group_size": work.group,
            "max_new_tokens": work.new_tokens,
            "engine": "torch",
            "eval": {"levels": 0},
        }
        recipe["rollout"] = sampling
        recipe |= {"teacher": {"path": job.teacher}} if work.taught else {"reward": f"{WORKLOADS}:digit_share"}
    if work.lora_rank:
        recipe["model"]["lora"] = {"rank": work.lora_rank, "alpha": 2 * work.lora_rank}
    if work.task == "agentic":
        recipe["env"] = {"name": f"{WORKLOADS}:Quiz", "max_turns": TURNS, "isolate": False}

    def clocked(task, *more):
        """The real loop, timed from one step's end to the next, so that logging counts too."""
        real_train = task.train
        models.append(task.learner.runners["policy"].backend.model)

        def noted(batch, number):
            batches.append(batch)
            return real_train(batch, number)

        job.between_steps()
        with patch.object(task, "train", noted):
            for step in run_steps(task, *more):
                yield step
                job.between_steps()
                peaks.append(step.metrics["peak_memory_gib"] * 2**30)  # each step resets an accelerator's own count
                if step.number == job.steps:
                    raise Done

    with patch("jumar.trainer.train.run_steps", clocked), suppress(Done):
        jumar.train(recipe)
    return {"flops": [matmul_flops(models[0], batch, work) for batch in batches], "peak": int(max(peaks))}


def matmul_flops(model, batch, work):
    """Of the weights' products: each distinct token through the layers, and each trained one through the head."""
    config, layers = model.config, 0
    for name, weight in model.hf_model.model.layers.named_parameters():
        used = config.num_experts_per_tok / len(weight) if ".experts." in name else weight.dim() > 1
        layers += used * weight.numel()
    distinct = len(build_tree([sample.tokens for sample in batch.samples]))
    trained = sum(int(sample.trained.sum()) for sample in batch.samples)
    # Backward is two passes, or one with frozen weights. Sampling, a reference and a teacher are one each.
    passes = 3 - bool(work.lora_rank) + (work.task != "sft") + work.taught
    return 2 * passes * (distinct * layers + trained * config.hidden_size * config.vocab_size)
