"""Qwen3-VL and Qwen3.5: a decoder with a vision tower and three axes of position. The second also has DeltaNets."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jumar.kernels.forest import Forest
from jumar.models.decoder import Attend, Critic, Decoder
from jumar.models.delta_net import Recur, recur_across, use_tree_delta_nets
from jumar.models.memory import recurrent_layers
from jumar.models.tower import prepare_tower, see
from jumar.packing.microbatch import MicroBatch, Part
from jumar.packing.packer import Load
from jumar.packing.sights import Sights
from jumar.types import Unit


class VisionBatch(MicroBatch):
    sights: Sights
    forest: Forest | None = None


class VisionDecoder(Decoder):
    _has_media = False

    def __init__(self, lm: Any) -> None:
        text = lm.model.language_model
        prepare_tower(lm.model.visual, text)
        use_tree_delta_nets(list(text.layers))
        super().__init__(lm)

    @property
    def blocks(self) -> list[Any]:
        return [*self.lm.model.visual.blocks, *self.lm.model.language_model.layers]

    def pack(self, units: Sequence[Unit], budget: int, ranks: int, share: bool) -> list[list[Load]]:
        # Every rank packs all the units, and so either all run the tower in each of these passes, or none does.
        self._has_media = any(sample.media for unit in units for sample in unit)
        return super().pack(units, budget, ranks, share)

    def micro_batch(self, units: Sequence[Unit], share: bool, device: torch.device) -> MicroBatch:
        micro = VisionBatch(units, share, device) if units else VisionBatch.filler(device)
        tree = micro.tree
        micro.sights = Sights(tree.media, len(tree), self.sequence)
        if recurrent_layers(self.config):
            micro.forest = Forest(tree.chain_lengths, tree.chain_parents, self.config.linear_conv_kernel_dim, device)
        return micro

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        recur: Recur | None = None,
        sights: Sights | None = None,
    ) -> Tensor:
        """`positions` are [tokens], or [3, tokens] with pictures."""
        text = self.lm.model.language_model
        embedded, deeper = text.embed_tokens(tokens), list[Tensor]()
        if sights is not None:
            # A picture has four patches a token, whose activations no budget of tokens allows for.
            recompute, self.recompute = self.recompute, True
            try:
                embedded, deeper = see(self.lm.model.visual, embedded, sights)
            finally:
                self.recompute = recompute
        output = text(
            inputs_embeds=embedded[None],
            position_ids=positions.expand(3, -1)[:, None],
            use_cache=False,
            attend=attend,
            recur=recur,
            **({"deepstack_visual_embeds": deeper} if deeper else {}),
        )
        return output.last_hidden_state.squeeze(0)

    def _hidden_of(self, micro: Any, part: Part, attend: Attend) -> Tensor:
        recur = partial(recur_across, self.sequence, len(micro), micro.forest)
        sights = micro.sights if self._has_media or self.runs_every_weight or micro.tree.media else None
        return self.hidden(part.tokens, part.positions, attend, recur, sights)


class VisionCritic(VisionDecoder, Critic):
    pass
