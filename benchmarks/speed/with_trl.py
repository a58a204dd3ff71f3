"""A workload under TRL."""

import time

from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import GROUP, LR, digit_share


def run(job):
    work, settings, seconds = job.workload, job.settings, []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.last = time.perf_counter()

        def on_step_end(self, *_, **__):
            job.device.synchronize()
            seconds.append(time.perf_counter() - self.last)
            self.last = time.perf_counter()

    samples = work.batch * (GROUP if work.task == "rlvr" else 1)
    common = {
        "output_dir": str(job.scratch),
        "max_steps": job.steps,
        "per_device_train_batch_size": settings["micro"],
        "gradient_accumulation_steps": samples // settings["micro"],
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "use_cpu": job.device.kind == "cpu",
        "bf16": job.device.kind != "cpu",
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": [],
    }
    rows, more = job.rows(), {}
    if work.task == "rlvr":
        kind, rows = GRPOTrainer, [{"prompt": row["messages"]} for row in rows]
        paged = {"use_transformers_continuous_batching": settings.get("continuous_batching", False)}
        if job.device.kind == "cpu":  # or its cache takes nearly all of the machine's memory
            paged["transformers_continuous_batching_config"] = {"max_memory_percent": 0.1}
        sizes = {"num_generations": GROUP, "max_completion_length": work.new_tokens}
        config = GRPOConfig(**common, **sizes, **paged, shuffle_dataset=False)
        more["reward_funcs"] = lambda completions, **_: [digit_share(reply[0]["content"]) for reply in completions]
    elif work.task == "dpo":
        kind, config = DPOTrainer, DPOConfig(**common, train_sampling_strategy="sequential")
    else:
        kind, rows = SFTTrainer, [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
        # `padding_free` is TRL's packing with the rows of each step left as they are.
        packing = {"padding_free": True, "max_length": None} if settings.get("packed") else {}
        config = SFTConfig(**common, **packing, train_sampling_strategy="sequential")
    kind(job.model, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Clock()], **more).train()
    return {"seconds": seconds}
