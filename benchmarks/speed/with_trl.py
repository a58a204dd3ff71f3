"""A workload under TRL."""

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)
from workloads import LR, digit_share


def run(job):
    work, settings = job.workload, job.settings

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            job.between_steps()

        def on_step_end(self, *_, **__):
            job.between_steps()

    samples = work.batch * (work.group if work.task == "rlvr" else 1)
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
    if work.lora_rank:
        sizes = {"r": work.lora_rank, "lora_alpha": 2 * work.lora_rank}
        more["peft_config"] = LoraConfig(**sizes, target_modules="all-linear", task_type="CAUSAL_LM")
    if work.taught:
        kind, rows = DistillationTrainer, [{"prompt": row["messages"]} for row in rows]
        teacher = {"teacher_model_init_kwargs": {"dtype": "float32"}, "beta": 1.0}  # the reverse KL
        config = DistillationConfig(**common, **teacher, max_completion_length=work.new_tokens, shuffle_dataset=False)
        more["teacher_model"] = job.teacher
    elif work.task == "rlvr":
        kind, rows = GRPOTrainer, [{"prompt": row["messages"]} for row in rows]
        paged = {"use_transformers_continuous_batching": settings.get("continuous_batching", False)}
        if job.device.kind == "cpu":  # or its cache takes nearly all of the machine's memory
            paged["transformers_continuous_batching_config"] = {"max_memory_percent": 0.1}
        sizes = {"num_generations": work.group, "max_completion_length": work.new_tokens}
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
