"""Continuous batching: each step either admits waiting requests or adds a token to the running ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jumar.models.decoder import Decoder
from jumar.models.delta_net import Inputs
from jumar.packing.tree import sort_key
from jumar.rollout.engine.choice import extend
from jumar.rollout.engine.cohort import Cohort
from jumar.rollout.engine.memories import Memories, memory_tokens
from jumar.rollout.engine.prefill import Prefilled, prefill
from jumar.rollout.engine.prefix_cache import PrefixCache
from jumar.rollout.engine.sequence import Sequence

_LONGEST_WAIT = 16  # steps for which a few requests wait for company, as each cohort costs a little per token


@dataclass(frozen=True)
class Limits:
    cache_tokens: int  # for running sequences, and as many again for earlier prompts and turns
    prefill_tokens: int
    sequences: int = 512


class Engine:
    def __init__(self, model: Decoder, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.computed_tokens = 0
        self._waiting: dict[bytes, list[Sequence]] = {}  # by prompt, oldest first
        self._cohorts: list[Cohort] = []
        self._memory_tokens = memory_tokens(model.config, model.lm.lm_head.weight.element_size())
        self._cache = PrefixCache(limits.cache_tokens, self._memory_tokens)
        self._waited = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._cohorts)

    def add(self, sequence: Sequence) -> None:
        self._waiting.setdefault(sort_key(sequence.identity), []).append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences that finished."""
        if admitted := self._admit():
            self._begin(admitted)
        else:
            self._decode()
        finished = []
        for cohort in self._cohorts:
            for sequence, entry in cohort.retire():
                self._cache.add(entry)
                finished.append(sequence)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.seats]
        return finished

    def _admit(self) -> dict[bytes, list[Sequence]]:
        if not self._waiting:
            return {}
        running = [sequence for cohort in self._cohorts for sequence in cohort.seats]
        room = self.limits.cache_tokens - sum(s.request.max_new_tokens + self._memory_tokens for s in running)
        room -= sum(kv.shape[2] for cohort in self._cohorts for kv in cohort.prompts)
        admitted: dict[bytes, list[Sequence]] = {}
        count = 0
        for prompt, members in self._waiting.items():
            room -= len(members[0].request.tokens)
            for sequence in members:
                room -= sequence.request.max_new_tokens + self._memory_tokens
                if (running or count) and (room < 0 or len(running) + count >= self.limits.sequences):
                    break
                admitted.setdefault(prompt, []).append(sequence)
                count += 1
            if len(admitted.get(prompt, ())) < len(members):
                break
        self._waited += 1
        if 4 * count < len(running) and self._waited < _LONGEST_WAIT:
            return {}
        for prompt, members in admitted.items():
            self._waited = 0
            del self._waiting[prompt][: len(members)]
            if not self._waiting[prompt]:
                del self._waiting[prompt]
        return admitted

    def _begin(self, admitted: dict[bytes, list[Sequence]]) -> None:
        groups = [admitted[prompt] for prompt in sorted(admitted)]
        results = list(prefill(self.model, self._cache, [members[0] for members in groups], self.limits.prefill_tokens))
        self.computed_tokens += sum(result.computed for result in results)
        logits = self.model.logits(torch.stack([result.hidden for result in results]))
        rows = torch.tensor([row for row, members in enumerate(groups) for _ in members], device=logits.device)
        extend([sequence for members in groups for sequence in members], logits.index_select(0, rows))
        # Alike in shape, so that a grid is at least half full each way.
        by_shape: dict[tuple[int, int], list[tuple[Prefilled, list[Sequence]]]] = {}
        for result, members in zip(results, groups, strict=True):
            shape = (len(members) - 1).bit_length(), max(result.kv.shape[2], 128).bit_length()
            by_shape.setdefault(shape, []).append((result, members))
        for alike in by_shape.values():
            memories = [result.memories for result, members in alike for _ in members if result.memories]
            keys = [(result.kv, members) for result, members in alike]
            self._cohorts.append(Cohort(keys, Memories.joined(memories) if memories else None))

    def _decode(self) -> None:
        cohorts = self._cohorts
        sequences = [sequence for cohort in cohorts for sequence in cohort.seats]
        sizes = [len(cohort.seats) for cohort in cohorts]
        for cohort in cohorts:
            cohort.make_room()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            if len(cohorts) == 1:
                return cohorts[0].attend(layer, q, k, v, scale)
            parts = zip(cohorts, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            return torch.cat([cohort.attend(layer, q, k, v, scale) for cohort, q, k, v in parts])

        def recur(layer: int, inputs: Inputs) -> Tensor:
            parts = zip(cohorts, inputs.x.split(sizes), inputs.gates.split(sizes), strict=True)
            return torch.cat([cohort.recur(layer, replace(inputs, x=x, gates=gates)) for cohort, x, gates in parts])

        more = {"recur": recur} if cohorts[0].memories else {}
        newest = [(s.tokens[-1], s.first_position + len(s.tokens) - 1) for s in sequences]
        tokens, positions = torch.tensor(newest, device=cohorts[0].own.device).T.contiguous()
        extend(sequences, self.model.logits(self.model.hidden(tokens, positions, attend, **more)))
        self.computed_tokens += len(sequences)
