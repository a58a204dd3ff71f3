"""AdamW and its schedule."""

import math
from typing import Any

import torch
from torch import Tensor

from jumar.models.patterns import matches, select
from jumar.recipe.train import OptimizerOptions

MOMENTS = ("exp_avg", "exp_avg_sq")


def parameter_groups(parameters: dict[str, Tensor], options: OptimizerOptions) -> list[dict[str, Any]]:
    undecayed = select(parameters, options.no_decay, "optimizer.no_decay")
    select(parameters, options.group_lr, "optimizer.group_lr")
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        lr = next((lr for pattern, lr in options.group_lr.items() if matches(name, pattern)), options.lr)
        groups.setdefault((lr, 0.0 if name in undecayed else options.weight_decay), []).append(parameter)
    return [
        {"params": members, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()
    ]


def adamw(parameters: dict[str, Tensor], options: OptimizerOptions) -> torch.optim.AdamW:
    """With its state in place, so that a checkpoint has the same entries before and after the first update."""
    betas = options.betas[0], options.betas[1]
    optimizer = torch.optim.AdamW(parameter_groups(parameters, options), betas=betas, eps=options.eps, fused=True)
    for parameter in parameters.values():
        optimizer.state[parameter] = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer


def lr_factor(options: OptimizerOptions, step: int, total: int | None) -> float:
    """The share of the peak rate at `step`, counted from 1. A decay arrives at its floor on the last step."""
    peak_step = max(options.warmup_steps or int(options.warmup_ratio * (total or 0)), 1)
    if step <= peak_step or options.schedule == "constant":
        return min(step / peak_step, 1.0)
    assert total is not None
    progress = (step - peak_step) / (total - peak_step)
    left = 1 - progress if options.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return options.final_lr_ratio + (1 - options.final_lr_ratio) * left
