"""Builds a model without memory, checks it against its files, and gives each parameter's first value."""

import copy
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from jumar.errors import InputError
from jumar.models.decoder import ATTENTION_NAME, Critic, Decoder
from jumar.models.expert_layouts import Parts, stored_parts
from jumar.models.experts import use_grouped_experts
from jumar.models.fused import use_fused_operators
from jumar.models.lora import add_adapters, initial_adapter, is_adapter
from jumar.models.patterns import select
from jumar.models.weight_files import Index, WeightFiles
from jumar.recipe.model import ModelOptions

log = logging.getLogger(__name__)

Role = Literal["policy", "reference", "critic"]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Blueprint:
    def __init__(self, folder: Path, config: Any, options: ModelOptions, seed: int = 0, role: Role = "policy") -> None:
        self.files = WeightFiles(folder)
        self.config, self.options, self.seed, self.role = config, options, seed, role
        if config.tie_word_embeddings and self._has_own_head():
            log.warning("%s ties the head to the embedding, yet stores another head. It is kept untied.", folder)
            config.tie_word_embeddings = False
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.build().stock_parameters().items()}
        self._parts = {name: self._find(name) for name in self.shapes if not self._is_new(name)}
        self._check()

    def build(self) -> Decoder:
        """The model with its parameters on the meta device, in float32, and its buffers on the CPU."""
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION_NAME, dtype=torch.float32)
            if self.role == "critic":
                lm.lm_head = nn.Linear(config.hidden_size, 1, bias=False)
        lm.model.rotary_emb = type(lm.model.rotary_emb)(config)
        use_grouped_experts(lm)
        use_fused_operators(lm)
        if self.role == "reference":
            return Decoder(lm.requires_grad_(False))
        if self.options.lora:
            add_adapters(lm, self.options.lora)
        model = Critic(lm) if self.role == "critic" else Decoder(lm)
        parameters = model.stock_parameters()
        for name in select(parameters, self.options.freeze, "model.freeze"):
            parameters[name].requires_grad_(False)
        if self.role == "critic":
            parameters[HEAD].requires_grad_(True)
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise InputError("model.freeze leaves nothing to train.")
        return model

    def read(self, name: str, index: Index = ()) -> Tensor:
        """A slice of a parameter's first value, on the CPU, in the precision that it is stored in."""
        if is_adapter(name):
            return initial_adapter(name, self.shapes[name], self.seed)[index]
        if self._is_new(name):
            return torch.zeros(self.shapes[name])[index]
        return self._parts[name].read(self.files, index)

    def load(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        """The whole model on one device. Buffers keep their precision."""
        model = self.build()
        assign(model, ((name, self.read(name).to(device, dtype)) for name in self.shapes), device)
        return model.eval()

    def _is_new(self, name: str) -> bool:
        return is_adapter(name) or (self.role == "critic" and name == HEAD)

    def _find(self, name: str) -> Parts:
        stored = self.files.shapes
        if name == EMBEDDING and name not in stored and HEAD in stored and self.config.tie_word_embeddings:
            return Parts([[HEAD]], self.shapes[name])
        return stored_parts(name, self.shapes[name], stored)

    def _has_own_head(self) -> bool:
        shapes = self.files.shapes
        if HEAD not in shapes or EMBEDDING not in shapes:
            return False
        blocks = ((slice(start, start + 4096),) for start in range(0, shapes[EMBEDDING][0], 4096))
        return any(not torch.equal(self.files.read(HEAD, rows), self.files.read(EMBEDDING, rows)) for rows in blocks)

    def _check(self) -> None:
        stored = self.files.shapes
        wanted = {name: parts.shape for parts in self._parts.values() for names in parts.names for name in names}
        faults = [
            f"{name} has shape {list(stored[name])}, not {list(shape)}" if name in stored else f"{name} is missing"
            for name, shape in wanted.items()
            if stored.get(name) != shape
        ]
        if faults:
            raise InputError(f"The weights in {self.files.folder} do not fit its configuration: {_some(faults)}.")
        unused = [name for name in stored if name not in wanted and name != HEAD and not name.endswith(".inv_freq")]
        if unused and self.role == "policy":
            log.warning("%s holds weights that this model does not use: %s.", self.files.folder, _some(unused))


def assign(
    model: Decoder, values: Iterable[tuple[str, Tensor]], device: torch.device | None = None
) -> dict[str, nn.Parameter]:
    """Replaces parameters by stock name, keeping ties, and returns the new ones. Buffers go to `device`, if given."""
    old = model.stock_parameters()
    new = {name: nn.Parameter(value, old[name].requires_grad) for name, value in values}
    successors = {old[name]: parameter for name, parameter in new.items()}
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            if parameter in successors:
                setattr(module, key, successors[parameter])
    if device is not None:
        move_buffers(model, dict(model.named_buffers(remove_duplicate=False)), device)
    return new


def unallocated(model: Decoder, part: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters in `part` that are still on the meta device, by stock name."""
    own = set(part.parameters())
    return {name: p for name, p in model.stock_parameters().items() if p.is_meta and p in own}


def move_buffers(model: nn.Module, buffers: dict[str, Tensor], device: torch.device) -> None:
    for name, buffer in buffers.items():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, buffer.to(device))


def _some(items: list[str]) -> str:
    return "; ".join(items[:5]) + (f"; and {len(items) - 5} more" if len(items) > 5 else "")
