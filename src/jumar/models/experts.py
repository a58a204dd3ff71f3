"""A mixture's experts as two grouped matrix products, with no token dropped."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jumar.kernels.grouped_matmul import grouped_matmul
from jumar.kernels.moe_permute import permute, unpermute
from jumar.models.fused import gated


def expert_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def use_grouped_experts(model: nn.Module) -> None:
    for module in expert_modules(model).values():
        module.forward = partial(_forward, module)


def _forward(module: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    rows, places = permute(hidden, choices)
    flat = choices.flatten()
    counts = flat.new_zeros(module.num_experts).index_add_(0, flat, torch.ones_like(flat))
    inner = gated(module.act_fn, grouped_matmul(rows, module.gate_up_proj, counts))
    return unpermute(grouped_matmul(inner, module.down_proj, counts), places, weights)
