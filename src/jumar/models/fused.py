"""Puts the fused norm, rotary and SwiGLU operators into one stock model, and leaves its classes as they are.

Families differ in small ways, such as Gemma's `1 + weight`, so a module is changed only if its code is Llama's.
"""

import dis
import importlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from jumar.devices.device import Device
from jumar.families import (
    expert_count,
    experts_per_token,
    family_of,
    inner_size,
    setting,
    text_config,
    tower_width,
)
from jumar.kernels.attention import chain_attention
from jumar.kernels.delta_rule import delta_rule
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.full_attention import full_attention
from jumar.kernels.linear import embedding, linear, sums_in_place
from jumar.kernels.rms_norm import rms_norm
from jumar.kernels.rotary import rotary
from jumar.kernels.selection import DENSE, MOE, select_kernels
from jumar.kernels.swiglu import gate_up, silu_times, swiglu
from jumar.kernels.variant_attention import variant_attention
from jumar.models.memory import heads_by_layer, recurrent_layers, windowed_layers
from jumar.recipe.model import KernelOptions

log = logging.getLogger(__name__)

_ROTATE = "apply_rotary_pos_emb"


def choose_kernels(config: Any, device: Device, dtype: torch.dtype, options: KernelOptions) -> dict[str, str]:
    """Tries the kernels that this model needs, at its own sizes, and names those chosen."""
    vision = config.vision_config if family_of(config).has_vision else None
    first, *others = dict.fromkeys(heads_by_layer(config))
    config = text_config(config)
    cap = setting(config, "attn_logit_softcapping")
    sizes = replace(
        ExampleSizes.usual(device.kind),
        hidden=config.hidden_size,
        inner=min(inner_size(config), 1024),
        state_size=getattr(config, "linear_key_head_dim", ExampleSizes.state_size),
        choices=min(experts_per_token(config) or 1, ExampleSizes.experts - 1),
        sinks=_has_sinks(config),
        cap=cap,
    )
    for heads in others:  # before the first layer's, whose verdict then switches the kernel on or off
        own = _with_heads(sizes, config, *heads)
        [verdict] = select_kernels(device, dtype, options, own, [chain_attention])
        if device.kind != "cpu" and not verdict.fused and not verdict.faulty:
            log.info("Attention with heads of size %d runs on the slower %s.", own.head_size, verdict)
    sizes = _with_heads(sizes, config, *first)
    operators = DENSE + MOE if expert_count(config) else DENSE
    if varies := bool(windowed_layers(config) or cap or sizes.sinks):
        operators += (variant_attention,)
    if recurrent_layers(config):
        operators += (delta_rule,)
    verdicts = select_kernels(device, dtype, options, sizes, operators)
    if varies and device.kind != "cpu" and not variant_attention.is_on(device.kind):
        log.info("Attention with a window, a soft cap or sinks runs in plain PyTorch, which is slower.")
    if vision:
        sizes = replace(sizes, heads=2, head_size=tower_width(vision) // vision.num_heads)
        verdicts += select_kernels(device, dtype, options, sizes, [full_attention])
    return {verdict.operator: str(verdict) for verdict in verdicts}


def _with_heads(sizes: ExampleSizes, config: Any, key_heads: int, head_size: int) -> ExampleSizes:
    tried = min(key_heads, 2)
    return replace(sizes, heads=config.num_attention_heads // key_heads * tried, key_heads=tried, head_size=head_size)


def _has_sinks(config: Any) -> bool:
    """No setting says so, but such a model's code gives attention this keyword."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    return "s_aux=" in inspect.getsource(importlib.import_module(name))


def use_fused_operators(model: nn.Module) -> None:
    forwards = {kind: _fused_forward(kind) for kind in set(map(type, model.modules()))}
    for module in model.modules():
        if forward := forwards[type(module)]:
            module.forward = partial(forward, module)


def unfused_modules(model: nn.Module) -> list[str]:
    """The classes of norm, feed-forward and attention modules that run the library's code, not a fused operator."""
    kinds = {type(module) for module in model.modules() if "forward" not in vars(module)}
    return sorted(kind.__name__ for kind in kinds if kind.__name__.endswith(("RMSNorm", "MLP", "Attention")))


def memory_saving_kernels(model: nn.Module, kind: str, options: KernelOptions) -> frozenset[str]:
    """The operators that keep less for the backward pass, since they run as an accelerator's fused kernels."""
    if kind == "cpu":
        return frozenset()
    stock_norms = any(name.endswith("RMSNorm") for name in unfused_modules(model))
    runs = {swiglu.name: swiglu.is_on(kind), rms_norm.name: rms_norm.is_on(kind) and not stock_norms}
    return frozenset(name for name, is_on in runs.items() if is_on and options.wish(name) != "reference")


def gated(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    if is_silu(activation):
        return swiglu(gate_and_up)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return activation(gate) * up


def is_silu(activation: Any) -> bool:
    return isinstance(activation, nn.SiLU | SiLUActivation)


def _fused_forward(kind: type[nn.Module]) -> Callable[..., Any] | None:
    if kind in (nn.Linear, nn.Embedding):
        return _linear if kind is nn.Linear else _embedding
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType):
        return None
    if _steps(forward) == _steps(LlamaRMSNorm.forward):
        return _norm
    if _steps(forward) == _steps(LlamaMLP.forward):
        return _mlp
    stock = forward.__globals__.get(_ROTATE)
    if stock is None or _ROTATE not in forward.__code__.co_names or not _rotates_halves(stock):
        return None
    # The stock code, looking that one name up in a copy of its globals.
    names = forward.__globals__ | {_ROTATE: partial(_rotate, stock)}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@cache
def _steps(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(step.opname, step.argval) for step in dis.get_instructions(inspect.unwrap(function))]


def _rotates_halves(stock: Callable[..., tuple[Tensor, Tensor]]) -> bool:
    q, cos, sin = torch.arange(48.0, device="cpu").sin().view(3, 1, 2, 8)
    try:
        found, _ = stock(q[:, None], q[:, None], cos, sin)
    except (TypeError, ValueError, RuntimeError, IndexError):  # another signature or layout
        return False
    expected = rotary.reference(q[:, :, None], cos[:, :, None], sin[:, :, None]).transpose(1, 2)
    return found.shape == expected.shape and torch.allclose(found, expected)


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _embedding(module: nn.Embedding, tokens: Tensor) -> Tensor:
    return embedding(tokens, module.weight, module.padding_idx)


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _mlp(module: Any, x: Tensor) -> Tensor:
    if not is_silu(module.act_fn):
        return type(module).forward(module, x)
    gate, up = module.gate_proj, module.up_proj
    is_on = gate_up.is_on(x.device.type) and swiglu.is_on(x.device.type)
    may_fuse = is_on and all(is_bare(layer) and not sums_in_place(layer.weight) for layer in (gate, up))
    if may_fuse and (kernel := gate_up.fused_for(x, gate.weight, up.weight)):
        return module.down_proj(kernel(x, gate.weight, up.weight))
    return module.down_proj(silu_times(gate(x), up(x)))


def is_bare(layer: nn.Module) -> bool:
    """Whether calling it does no more than multiply by its weight. ZeRO, for one, gathers the weight in a hook."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) is nn.Linear and layer.bias is None and not has_hooks


def _rotate(stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    is_usual = cos.ndim == 3 and cos.shape[-1] == q.shape[-1] and cos.dtype == q.dtype  # OLMo rotates in float32
    if more or named or not (is_usual and rotary.is_on(q.device.type)):
        return stock(q, k, cos, sin, *more, **named)
    # With tokens before heads, as they lie in memory and as attention wants them, nothing is copied.
    return tuple(rotary(x.transpose(1, 2), cos[:, :, None], sin[:, :, None]).transpose(1, 2) for x in (q, k))
