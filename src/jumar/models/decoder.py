"""A stock decoder run on a prefix tree, with attention and the head supplied from outside."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from jumar.kernels.attention import chain_attention
from jumar.kernels.head import head_scores
from jumar.models.routing import Routers
from jumar.packing.microbatch import MicroBatch, Part
from jumar.parallel.collectives import total
from jumar.parallel.sequence import attend_across

# (layer, queries, keys, values, scale) -> output; each [tokens, heads, head size]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

ATTENTION_NAME = "jumar"  # transformers builds no mask for a name that it has no mask function for


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return attend(module.layer_idx, q, k, v, scaling)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)


class Scores(NamedTuple):
    """Of a whole micro-batch, on every rank that shares it. A tuple, since sharding wrappers look for tensors in it."""

    values: Tensor  # each target's log-probability or, from a critic, the value of the state before it
    entropy: Tensor | None = None
    balance: Tensor | None = None  # a mixture's balance loss, summed over samples
    expert_load: Tensor | None = None  # [layers, experts], of this rank's part alone


class Decoder(nn.Module):
    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm: Any = lm
        self.config = lm.config
        self.recompute = False
        self.offload = False  # whether the inputs of recomputed blocks wait in host memory
        self.sequence: ProcessGroup | None = None  # the ranks that share each micro-batch
        self.routers = Routers(lm)
        for block in self.blocks:
            block.forward = partial(self._run_block, block.forward)

    @property
    def blocks(self) -> list[Any]:
        return list(self.lm.model.layers)

    @property
    def has_adapters(self) -> bool:
        return hasattr(self.lm, "peft_config")

    def stock_parameters(self) -> dict[str, nn.Parameter]:
        """By their names in transformers; a tied one appears once."""
        return {name.replace(".base_layer.", "."): parameter for name, parameter in self.lm.named_parameters()}

    def forward(self, micro: MicroBatch, temperature: float = 1.0, entropy: bool = False) -> Scores:
        group = self.sequence
        part = Part(micro) if group is None else Part(micro, group.rank(), group.size())

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            return attend_across(group, len(micro), chain_attention, q, k, v, micro.chains, scale)

        with self.routers.recording() as routes:
            hidden = self.hidden(part.tokens, part.positions, attend).index_select(0, part.loss_rows)
        own = self._head(hidden, part.target_rows, part.target_tokens, temperature, entropy)
        return Scores(
            total(part.among_all(own.values), group),
            None if own.entropy is None else total(part.among_all(own.entropy), group),
            self.routers.balance(routes, part, group),
            self.routers.load(routes, part),
        )

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self.lm.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm.lm_head(hidden).float()

    def _head(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Scores:
        return Scores(*head_scores(hidden, self.lm.lm_head.weight, rows, tokens, temperature, entropy))

    def _run_block(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not (self.recompute and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        with save_on_cpu(torch.accelerator.is_available(), args[0].device.type) if self.offload else nullcontext():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class Critic(Decoder):
    """A decoder whose head has one output."""

    def _head(self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Scores:
        return Scores((hidden.float() @ self.lm.lm_head.weight.float()[0])[rows])
