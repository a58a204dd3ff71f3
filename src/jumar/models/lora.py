"""Low-rank adapters: peft's on linear layers, and Jumar's own on a mixture's stacked experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from jumar.errors import InputError
from jumar.kernels.adapted_linear import adapted_linear
from jumar.models.experts import adapt_experts, expert_modules, is_grouped, projections
from jumar.models.fused import is_bare
from jumar.models.patterns import select
from jumar.models.token_rows import token_of
from jumar.recipe.model import ALL_LINEAR, LoraOptions
from jumar.types import derive_seed

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
_EXPERTS_DOWN, _EXPERTS_UP = "_lora_A", "_lora_B"
_HALVES = {"gate_proj", "up_proj"}


def add_adapters(lm: nn.Module, options: LoraOptions) -> None:
    """Freezes all but the adapters and `train_whole`."""
    from peft import inject_adapter_in_model

    modules = dict(lm.named_modules())
    whole = select(modules, options.train_whole, "model.lora.train_whole")
    targets, experts = _targets(lm, {name: modules[name] for name in modules.keys() - whole}, options.targets)
    lm.requires_grad_(False)
    if targets:
        inject_adapter_in_model(peft_config(options, sorted(targets)), lm, low_cpu_mem_usage=True)
    # Some releases take a mixture's dense MLP layers for the experts of transformers 4, and adapt the experts instead.
    if missed := [name for name in sorted(targets) if not hasattr(lm.get_submodule(name), "lora_A")]:
        raise InputError(
            f"This release of peft can't adapt {missed[0]}. Upgrade it, or set model.lora.targets=[self_attn, experts]."
        )
    for layer in map(lm.get_submodule, () if options.dropout else targets):
        layer.forward = partial(_adapted_forward, layer)
    for block, module in expert_modules(lm).items():
        named = {name.rpartition(".")[2] for name in experts if name.startswith(f"{block}.")}
        if ranks := _expert_ranks(module, named, options.rank):
            adapt_experts(module, ranks, options.scale, options.dropout)
    for name in whole:
        modules[name].requires_grad_(True)


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """Only in float32 on a CPU. In bfloat16, training would round otherwise than peft does in scoring and serving."""
    base, down, up = parts = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    trains_on_cpu = x.is_cpu and x.dtype == torch.float32 and x.ndim > 1 and torch.is_grad_enabled()
    if trains_on_cpu and all(map(is_bare, parts)) and not base.weight.requires_grad:
        return adapted_linear(x, base.weight, down.weight, up.weight, layer.scaling["default"])
    return type(layer).forward(layer, x)


def _targets(lm: nn.Module, modules: dict[str, nn.Module], patterns: list[str] | None) -> tuple[set[str], set[str]]:
    """Linear layers, and experts' weights. A pattern means the experts if it names them, or no linear layer."""
    linear = {name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and name != "lm_head"}
    of_experts = {
        f"{block}.{part}"
        for block, module in expert_modules(lm).items()
        if block in modules and is_grouped(module)
        for part in (*projections(module), *(_HALVES if module.has_gate else ()))
    }
    targets, experts = set[str]() if patterns else linear, set[str]()
    for pattern in patterns or ():
        own = "*" if pattern == ALL_LINEAR else pattern
        tables = (name for name, module in modules.items() if name == "lm_head" or isinstance(module, nn.Embedding))
        if any(name.rpartition(".")[2] == pattern for name in tables):
            raise InputError(
                f"model.lora.targets: {pattern} can't have an adapter. Set model.lora.train_whole=[{pattern}]."
            )
        found = select(linear | of_experts, [own], "model.lora.targets")
        targets |= found & linear
        if pattern == ALL_LINEAR or "experts" in pattern or not found & linear:
            experts |= found & of_experts
    return targets, experts


def _expert_ranks(module: Any, named: set[str], rank: int) -> dict[str, int]:
    """By weight. The gate and up projections are one, so they share an adapter of both their ranks, as in peft."""
    if not named:
        return {}
    ranks = {name: rank for name in projections(module) if name in named}
    if module.has_gate and named & _HALVES:
        if not named >= _HALVES:
            raise InputError(
                "model.lora.targets: the experts' gate_proj and up_proj are one weight. Name both, or neither."
            )
        ranks["gate_up_proj"] = 2 * rank
    return ranks


def peft_config(options: LoraOptions, targets: list[str], base: str | None = None) -> Any:
    from peft import LoraConfig

    alpha = options.scale * options.rank
    return LoraConfig(
        r=options.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=options.dropout,
        target_modules=targets,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    )


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP, _EXPERTS_DOWN, _EXPERTS_UP)) or token_of(name) is not None


def adapter_names(weight_name: str) -> tuple[str, str]:
    """The two factors that belong to a stock weight, if it is adapted: [..., rank, inputs] and [..., outputs, rank]."""
    if not weight_name.endswith(".weight"):
        return weight_name + _EXPERTS_DOWN, weight_name + _EXPERTS_UP
    module = weight_name.removesuffix(".weight")
    return module + _DOWN, module + _UP


def transposed_weights(lm: nn.Module) -> frozenset[str]:
    """Those that are [..., inputs, outputs]."""
    modules = ((name.removesuffix(".base_layer"), module) for name, module in lm.named_modules())
    return frozenset(
        f"{name}.{key}"
        for name, module in modules
        if isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        for key, _ in module.named_parameters(recurse=False)
    )


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """peft's distribution, drawn from the name so that every layout starts from the same values."""
    if not name.endswith((_DOWN, _EXPERTS_DOWN)):
        return torch.zeros(shape)
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # By scale: peft's own switch also changes requires_grad, which sharded backends can't follow.
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    own: dict[Any, Any] = {module: module.lora_scale for module in model.modules() if hasattr(module, "lora_scale")}
    for layer in layers:
        layer.set_scale("default", 0)
    for module in own:
        module.lora_scale = 0.0
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
        for module, scale in own.items():
            module.lora_scale = scale
