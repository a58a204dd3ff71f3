"""Sequences that began decoding together, and so have written equally many tokens.

They sit in a grid of prompts x members. A prompt's keys are held once and read by all its members in one
product; each member's own keys lie beside them. Nothing is gathered or copied from one token to the next.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from jumar.inference.generation import Generation
from jumar.inference.torch_engine.prefix_cache import CacheEntry
from jumar.inference.torch_engine.recurrent_state import RecurrentState
from jumar.models.attention import Scoring
from jumar.models.families.qwen3_5 import Inputs, one_step

_FIRST_CAPACITY = 32


class DecodeBatch:
    def __init__(
        self, groups: list[tuple[Tensor, list[Generation]]], recurrent_state: RecurrentState | None = None
    ) -> None:
        """`groups` pairs each prompt's keys and values with the sequences that continue it."""
        self.recurrent_state = recurrent_state  # of the members, in the order of `seats`
        self.prompts = [kv for kv, _ in groups]
        self.length = 0  # of each member's own keys
        like = self.prompts[0]
        layers, _, _, heads, size = like.shape
        width, longest = max(len(members) for _, members in groups), max(kv.shape[2] for kv in self.prompts)
        # Prompts are padded in front, so that a sliding window is the same slice of each.
        self.shared = like.new_zeros(layers, 2, len(groups), heads, longest, size)
        self.padding = like.new_zeros(len(groups), heads, 1, longest, dtype=torch.float32)
        for row, kv in enumerate(self.prompts):
            self.shared[:, :, row, :, -kv.shape[2] :] = kv.transpose(2, 3)
            self.padding[row, :, :, : -kv.shape[2]] = -torch.inf
        self.own = like.new_empty(layers, 2, len(groups), heads, width, 0, size)
        self._slot({s: (row, slot) for row, (_, members) in enumerate(groups) for slot, s in enumerate(members)})

    def make_room(self) -> None:
        """For one more token of each member."""
        if self.length == self.own.shape[5]:
            most = max(sequence.request.max_new_tokens for sequence in self.slots)
            shape = list(self.own.shape)
            shape[5] = min(max(2 * self.length, _FIRST_CAPACITY), most)
            grown = self.own.new_empty(shape)
            grown[..., : self.length, :] = self.own
            self.own = grown
        self.length += 1
        # Cut up for all layers at once, since each call costs more than its work.
        own = self.own.flatten(0, 1)[..., : self.length, :]
        self._newest = own[..., -1, :].transpose(2, 3).unbind()
        self._own = _keys_and_values(own.flatten(1, 3))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        _, _, _, heads, _, _, size = self.own.shape
        if k.shape[1:] == (heads, size):
            return self._attend(layer, q, k, v, scoring)
        # This layer has fewer or smaller heads than the cache.
        copies = q.shape[1] // k.shape[1]
        wide = pad(q, (0, size - q.shape[2], 0, copies * heads - q.shape[1]))
        k, v = (pad(x, (0, size - x.shape[2], 0, heads - x.shape[1])) for x in (k, v))
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=pad(scoring.sinks, (0, copies * heads - q.shape[1])))
        return self._attend(layer, wide, k, v, scoring)[:, : q.shape[1], : q.shape[2]]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        _, _, rows, heads, width, _, size = self.own.shape
        if self._filled is not None:
            q, k, v = (x.index_select(0, self._filled) for x in (q, k, v))
        self._newest[2 * layer].copy_(k.view(rows, width, heads, size))
        self._newest[2 * layer + 1].copy_(v.view(rows, width, heads, size))
        (own_keys, own_values), (keys, values) = self._own[layer], self._shared[layer]
        padding, length = self._padding, self.length
        if scoring.window:
            length = min(length, scoring.window)
            first = max(values.shape[1] - (scoring.window - length), 0)
            own_keys, own_values = own_keys[..., -length:], own_values[:, -length:]
            keys, values, padding = keys[..., first:], values[:, first:], padding[..., first:]
        q = q.reshape(rows, width, heads, -1).transpose(1, 2).contiguous()
        if q.dtype != torch.float32:  # As in flash attention: bfloat16 can't tell apart the scores of biased keys.
            q, keys, own_keys = q.float(), keys.float(), own_keys.float()
        q = (q * scoring.scale).view(rows * heads, -1, size)
        shared_scores = torch.baddbmm(padding, q, keys)
        own_scores = torch.bmm(q.view(len(own_keys), -1, size), own_keys).view(len(q), -1, length)
        scores = [shared_scores, own_scores]
        if scoring.cap:
            scores = [scoring.capped(shared_scores).add_(padding), scoring.capped(own_scores)]
        if scoring.sinks is not None:
            scores.append(scoring.sinks.view(heads, 1, -1).expand(rows, -1, width, -1).reshape(len(q), -1, 1))
        weights = torch.cat(scores, dim=-1).softmax(-1).to(values.dtype)
        on_shared, on_own, *_ = weights.split_with_sizes([part.shape[2] for part in scores], dim=-1)
        out = torch.bmm(on_own.view(len(own_keys), -1, length), own_values).view_as(q)
        if values.shape[1]:
            out.baddbmm_(on_shared, values)
        out = out.view(rows, heads, width, -1).transpose(1, 2).reshape(rows * width, -1, size)
        return out if self._taken is None else out.index_select(0, self._taken)

    def recur(self, layer: int, inputs: Inputs) -> Tensor:
        assert self.recurrent_state
        return one_step(inputs, self.recurrent_state.layer(layer))

    def retire(self) -> Iterator[tuple[Generation, CacheEntry]]:
        """Takes out the finished sequences, each with what all but its last token left."""
        finished = [(number, sequence) for number, sequence in enumerate(self.slots) if sequence.finish]
        for number, sequence in finished:
            row, slot = self.slots[sequence]
            pieces = [self.prompts[row], self.own[:, :, row, :, slot, : self.length].transpose(2, 3).clone()]
            read = np.append(sequence.identity, np.array(sequence.tokens[:-1], np.int32))
            yield (
                sequence,
                CacheEntry(read, pieces, self.recurrent_state.of([number]) if self.recurrent_state else None),
            )
        if finished:
            if self.recurrent_state:
                self.recurrent_state = self.recurrent_state.of(
                    [n for n, sequence in enumerate(self.slots) if not sequence.finish]
                )
            self._slot(self._packed({s: place for s, place in self.slots.items() if not s.finish}))

    def _packed(self, slots: dict[Generation, tuple[int, int]]) -> dict[Generation, tuple[int, int]]:
        """Shrinks the grid, if that would halve it."""
        by_row: dict[int, list[Generation]] = {}
        for sequence, (row, _) in slots.items():
            by_row.setdefault(row, []).append(sequence)
        width = max(map(len, by_row.values()), default=0)
        if not slots or 2 * len(by_row) * width > self.own.shape[2] * self.own.shape[4]:
            return slots
        layers, _, _, heads, _, capacity, size = self.own.shape
        own = self.own.new_zeros(layers, 2, len(by_row), heads, width, capacity, size)
        moved = {s: (row, slot) for row, members in enumerate(by_row.values()) for slot, s in enumerate(members)}
        for sequence, (row, slot) in moved.items():
            own[:, :, row, :, slot] = self.own[:, :, slots[sequence][0], :, slots[sequence][1]]
        rows = torch.tensor(list(by_row), device=own.device)
        self.own, self.shared, self.padding = own, self.shared.index_select(2, rows), self.padding.index_select(0, rows)
        self.prompts = [self.prompts[row] for row in by_row]
        return moved

    def _slot(self, slots: dict[Generation, tuple[int, int]]) -> None:
        self.slots = slots
        rows, width = self.own.shape[2], self.own.shape[4]
        self._shared = _keys_and_values(self.shared.flatten(0, 1).flatten(1, 2))
        self._padding = self.padding.flatten(0, 1)
        self._taken = self._filled = None
        if slots and len(slots) < rows * width:
            taken = {row * width + slot: index for index, (row, slot) in enumerate(slots.values())}
            self._taken = torch.tensor(list(taken), device=self.own.device)
            # An empty seat repeats the first sequence; its result is dropped.
            self._filled = torch.tensor([taken.get(place, 0) for place in range(rows * width)], device=self.own.device)


def _keys_and_values(held: Tensor) -> list[tuple[Tensor, Tensor]]:
    """By layer, with the keys transposed. `held` has each layer's keys and then its values."""
    return list(zip(held[0::2].mT.unbind(), held[1::2].unbind(), strict=True))
