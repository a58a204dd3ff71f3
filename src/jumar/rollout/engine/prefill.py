"""Runs prompts through the model as a prefix tree, leaving out what is cached."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jumar.kernels.attention import chain_attention
from jumar.kernels.chains import group_chains
from jumar.models.decoder import Decoder
from jumar.models.memory import head_size
from jumar.packing.tree import build_tree, common_prefix
from jumar.rollout.engine.prefix_cache import PrefixCache, span_of
from jumar.types import Tokens


@dataclass
class Prefilled:
    kv: Tensor
    hidden: Tensor  # at the last token
    computed: int  # tokens


def prefill(model: Decoder, cache: PrefixCache, prompts: list[Tokens], budget: int) -> Iterator[Prefilled]:
    """`prompts` are distinct and in `sort_key` order. A forward pass takes about `budget` new tokens."""
    waiting: list[_Prompt] = []
    size = 0
    for tokens in prompts:
        prompt = _Prompt(tokens, common_prefix(waiting[-1].tokens, tokens) if waiting else 0, cache)
        if waiting and size + prompt.new > budget:
            yield from _run(model, cache, waiting)
            waiting, size, prompt = [], 0, _Prompt(tokens, 0, cache)
        waiting.append(prompt)
        size += prompt.new
    yield from _run(model, cache, waiting)


class _Prompt:
    def __init__(self, tokens: Tokens, shared: int, cache: PrefixCache) -> None:
        self.tokens, self.shared = tokens, shared  # `shared` with the prompt before it
        cached, self.pieces = cache.longest(tokens[:-1])  # the last token is always run, for its hidden state
        self.known = max(shared, cached)
        self.new = len(tokens) - self.known


def _run(model: Decoder, cache: PrefixCache, prompts: list[_Prompt]) -> list[Prefilled]:
    config, like = model.config, model.lm.lm_head.weight
    tree = build_tree([prompt.tokens for prompt in prompts])

    def on_device(array: Any) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(like.device)

    kv = like.new_empty(config.num_hidden_layers, 2, len(tree), config.num_key_value_heads, head_size(config))
    for prompt, path in zip(prompts, tree.paths, strict=True):
        if prompt.known > prompt.shared:
            first = int(path[prompt.shared])
            kv[:, :, first : first + prompt.known - prompt.shared] = span_of(prompt.pieces, prompt.shared, prompt.known)
    new_rows = np.concatenate([path[prompt.known :] for prompt, path in zip(prompts, tree.paths, strict=True)])
    rows, counts = on_device(new_rows), [prompt.new for prompt in prompts]
    chains = group_chains(counts, tree.paths, like.device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        keys, values = kv[layer]
        return chain_attention(q, keys.index_copy_(0, rows, k), values.index_copy_(0, rows, v), chains, scale)

    hidden = model.hidden(on_device(tree.tokens[new_rows]), on_device(tree.positions[new_rows]), attend)
    results = []
    for prompt, path, last in zip(prompts, tree.paths, hidden[on_device(np.cumsum(counts) - 1)], strict=True):
        results.append(Prefilled(kv.index_select(2, on_device(path)), last, prompt.new))
        cache.add(prompt.tokens, [results[-1].kv])
    return results
