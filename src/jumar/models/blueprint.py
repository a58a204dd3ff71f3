"""The plan of a transformers decoder."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from jumar.models.decoder import ATTENTION_NAME, Critic, Decoder
from jumar.models.expert_layouts import Parts, stored_parts
from jumar.models.experts import use_grouped_experts
from jumar.models.fused import use_fused_operators
from jumar.models.lora import add_adapters, is_adapter
from jumar.models.plan import Plan, Role
from jumar.recipe.model import ModelOptions

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Blueprint(Plan[Decoder]):
    def __init__(self, folder: Path, config: Any, options: ModelOptions, seed: int = 0, role: Role = "policy") -> None:
        super().__init__(folder, config, options, seed, role)
        if config.tie_word_embeddings and self._has_own_head():
            log.warning("%s ties the head to the embedding, yet stores another head. It is kept untied.", folder)
            config.tie_word_embeddings = False
        self._match_files()

    def build(self) -> Decoder:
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
        return self._frozen_as_asked(model, but=[HEAD] if self.role == "critic" else [])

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

    def _is_spare(self, stored: str) -> bool:
        return stored == HEAD or stored.endswith(".inv_freq")
