"""Sequences that began decoding together, and so have written equally many tokens.

They sit in a grid of prompts x members. A prompt's keys are held once and read by all its members in one
product; each member's own keys lie beside them. Nothing is gathered or copied from one token to the next.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jumar.models.delta_net import Inputs, one_step
from jumar.rollout.engine.memories import Memories
from jumar.rollout.engine.prefix_cache import Entry
from jumar.rollout.engine.sequence import Sequence

_FIRST_CAPACITY = 32


class Cohort:
    def __init__(self, groups: list[tuple[Tensor, list[Sequence]]], memories: Memories | None = None) -> None:
        """`groups` pairs each prompt's keys and values with the sequences that continue it."""
        self.memories = memories  # of the members, in the order of `seats`
        self.prompts = [kv for kv, _ in groups]
        self.length = 0  # of each member's own keys
        like = self.prompts[0]
        layers, _, _, heads, size = like.shape
        width, longest = max(len(members) for _, members in groups), max(kv.shape[2] for kv in self.prompts)
        self.shared = like.new_zeros(layers, 2, len(groups), heads, longest, size)
        self.padding = like.new_zeros(len(groups), 1, 1, longest)
        for row, kv in enumerate(self.prompts):
            self.shared[:, :, row, :, : kv.shape[2]] = kv.transpose(2, 3)
            self.padding[row, :, :, kv.shape[2] :] = -torch.inf
        self.own = like.new_empty(layers, 2, len(groups), heads, width, 0, size)
        self._seat({s: (row, seat) for row, (_, members) in enumerate(groups) for seat, s in enumerate(members)})

    def make_room(self) -> None:
        """For one more token of each member."""
        if self.length == self.own.shape[5]:
            most = max(sequence.request.max_new_tokens for sequence in self.seats)
            shape = list(self.own.shape)
            shape[5] = min(max(2 * self.length, _FIRST_CAPACITY), most)
            grown = self.own.new_empty(shape)
            grown[..., : self.length, :] = self.own
            self.own = grown
        self.length += 1

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        _, _, rows, heads, width, _, size = self.own.shape

        def in_grid(x: Tensor) -> Tensor:
            x = x if self._filled is None else x.index_select(0, self._filled)
            return x.reshape(rows, width, heads, -1, size).transpose(1, 2)

        own_keys, own_values = self.own[layer, ..., : self.length, :]
        own_keys[..., -1:, :], own_values[..., -1:, :] = in_grid(k), in_grid(v)
        keys, values = self.shared[layer]
        q = (in_grid(q) * scale).contiguous()
        shared_scores = q.flatten(2, 3) @ keys.mT + self.padding
        scores = torch.cat([shared_scores, (q @ own_keys.mT).flatten(2, 3)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
        on_shared, on_own = weights.split([keys.shape[2], self.length], dim=-1)
        out = (on_shared @ values).view_as(q) + on_own.unflatten(2, (width, -1)) @ own_values
        out = out.transpose(1, 2).reshape(rows * width, -1, size)
        return out if self._taken is None else out.index_select(0, self._taken)

    def recur(self, layer: int, inputs: Inputs) -> Tensor:
        assert self.memories
        return one_step(inputs, self.memories.layer(layer))

    def retire(self) -> Iterator[tuple[Sequence, Entry]]:
        """Takes out the finished sequences, each with what all but its last token left."""
        finished = [(number, sequence) for number, sequence in enumerate(self.seats) if sequence.finish]
        for number, sequence in finished:
            row, seat = self.seats[sequence]
            pieces = [self.prompts[row], self.own[:, :, row, :, seat, : self.length].transpose(2, 3).clone()]
            read = np.append(sequence.identity, np.array(sequence.tokens[:-1], np.int32))
            yield sequence, Entry(read, pieces, self.memories.of([number]) if self.memories else None)
        if finished:
            if self.memories:
                self.memories = self.memories.of([n for n, sequence in enumerate(self.seats) if not sequence.finish])
            self._seat(self._packed({s: place for s, place in self.seats.items() if not s.finish}))

    def _packed(self, seats: dict[Sequence, tuple[int, int]]) -> dict[Sequence, tuple[int, int]]:
        """Shrinks the grid, if that would halve it."""
        by_row: dict[int, list[Sequence]] = {}
        for sequence, (row, _) in seats.items():
            by_row.setdefault(row, []).append(sequence)
        width = max(map(len, by_row.values()), default=0)
        if not seats or 2 * len(by_row) * width > self.own.shape[2] * self.own.shape[4]:
            return seats
        layers, _, _, heads, _, capacity, size = self.own.shape
        own = self.own.new_zeros(layers, 2, len(by_row), heads, width, capacity, size)
        moved = {s: (row, seat) for row, members in enumerate(by_row.values()) for seat, s in enumerate(members)}
        for sequence, (row, seat) in moved.items():
            own[:, :, row, :, seat] = self.own[:, :, seats[sequence][0], :, seats[sequence][1]]
        rows = torch.tensor(list(by_row), device=own.device)
        self.own, self.shared, self.padding = own, self.shared.index_select(2, rows), self.padding.index_select(0, rows)
        self.prompts = [self.prompts[row] for row in by_row]
        return moved

    def _seat(self, seats: dict[Sequence, tuple[int, int]]) -> None:
        self.seats = seats
        rows, width = self.own.shape[2], self.own.shape[4]
        self._taken = self._filled = None
        if seats and len(seats) < rows * width:
            taken = {row * width + seat: index for index, (row, seat) in enumerate(seats.values())}
            self._taken = torch.tensor(list(taken), device=self.own.device)
            # An empty seat repeats the first sequence; its result is dropped.
            self._filled = torch.tensor([taken.get(place, 0) for place in range(rows * width)], device=self.own.device)
