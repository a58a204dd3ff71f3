"""Continuous batching: each step either admits waiting requests or adds a token to the running ones."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jumar.inference.generation import Generation
from jumar.inference.torch_engine.decode_batch import DecodeBatch
from jumar.inference.torch_engine.dense_step import DenseStep, has_dense_step
from jumar.inference.torch_engine.prefill import Prefilled, prefill, prompt_states
from jumar.inference.torch_engine.prefix_cache import PrefixCache
from jumar.inference.torch_engine.recurrent_state import RecurrentState, memory_tokens
from jumar.inference.torch_engine.route_log import RouteLog
from jumar.inference.torch_engine.sampling import extend, score_prompt
from jumar.models.attention import Scoring
from jumar.models.decoder import Decoder
from jumar.models.families.qwen3_5 import Inputs
from jumar.packing.tree import sort_key

_LONGEST_WAIT = 16  # steps for which a few requests wait for company, as each decode batch costs a little per token
_FIRST_ROOM = 512  # tokens that are reserved for a reply when it begins


@dataclass(frozen=True)
class Limits:
    cache_tokens: int  # for running sequences, and as many again for earlier prompts and turns
    prefill_tokens: int
    sequences: int = 512
    keeps_routes: bool = False  # for router replay


class Engine:
    def __init__(self, model: Decoder, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.computed_tokens = 0
        self._waiting: dict[bytes, list[Generation]] = {}  # by prompt, oldest first
        self._decode_batches: list[DecodeBatch] = []
        self._memory_tokens = memory_tokens(model.config, model.lm.lm_head.weight.element_size())
        self._cache = PrefixCache(limits.cache_tokens, self._memory_tokens)
        self._waited = 0
        self._hidden: dict[int, Callable[..., Tensor]] = {}  # for the number of sequences that are running
        self._routes = RouteLog(model.routers) if limits.keeps_routes else None
        self._recording = self._routes.recording if self._routes else nullcontext

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._decode_batches)

    def add(self, sequence: Generation) -> None:
        self._waiting.setdefault(sort_key(sequence.identity), []).append(sequence)

    @torch.inference_mode()
    def abort(self, sequences: set[Generation]) -> None:
        for sequence in sequences:
            sequence.finish = "length"
        waiting = {prompt: [s for s in members if not s.finish] for prompt, members in self._waiting.items()}
        self._waiting = {prompt: members for prompt, members in waiting.items() if members}
        self._retire()

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Returns the sequences that finished."""
        self._preempt()
        if admitted := self._admit():
            self._begin(admitted)
        else:
            self._decode()
        return self._retire()

    def _retire(self) -> list[Generation]:
        finished = []
        for decode_batch in self._decode_batches:
            for sequence, entry in decode_batch.retire():
                self._cache.add(entry)
                finished.append(sequence)
                if self._routes:
                    self._routes.retired(sequence)
        self._decode_batches = [decode_batch for decode_batch in self._decode_batches if decode_batch.slots]
        if not self._decode_batches:  # the weights may now be replaced
            self._hidden = {}
        return finished

    def _running(self) -> list[Generation]:
        return [sequence for decode_batch in self._decode_batches for sequence in decode_batch.slots]

    def _reserved(self, sequence: Generation) -> int:
        """A decode batch doubles its memory as it grows."""
        return min(sequence.request.max_new_tokens, max(2 * len(sequence.tokens), _FIRST_ROOM)) + self._memory_tokens

    def _room(self) -> int:
        prompts = sum(kv.shape[2] for decode_batch in self._decode_batches for kv in decode_batch.prompts)
        return self.limits.cache_tokens - prompts - sum(map(self._reserved, self._running()))

    def _preempt(self) -> None:
        """While the replies have outgrown the cache, the newest goes back to the head of the queue."""
        while self._room() < 0 and len(running := self._running()) > 1:
            newest = running[-1]
            newest.finish = "length"
            self._retire()
            newest.finish = None
            newest.interrupt()
            prompt = sort_key(newest.identity)
            self._waiting = {prompt: [newest, *self._waiting.pop(prompt, ())]} | self._waiting

    def _admit(self) -> dict[bytes, list[Generation]]:
        if not self._waiting:
            return {}
        running, room = self._running(), self._room()
        admitted: dict[bytes, list[Generation]] = {}
        count = 0
        for prompt, members in self._waiting.items():
            room -= len(members[0].request.tokens)
            for sequence in members:
                room -= self._reserved(sequence)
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

    def _begin(self, admitted: dict[bytes, list[Generation]]) -> None:
        groups = [admitted[prompt] for prompt in sorted(admitted)]
        for sequence in (sequence for members in groups for sequence in members if sequence.request.scores_prompt):
            score_prompt(sequence, prompt_states(self.model, self._cache, sequence), self.model.logits)
        with self._recording():
            firsts = [members[0] for members in groups]
            results = list(prefill(self.model, self._cache, firsts, self.limits.prefill_tokens))
        if self._routes:
            self._routes.prefilled(groups, [result.computed for result in results])
        self.computed_tokens += sum(result.computed for result in results)
        logits = self.model.logits(torch.stack([result.hidden for result in results]))
        rows = torch.tensor([row for row, members in enumerate(groups) for _ in members], device=logits.device)
        extend([sequence for members in groups for sequence in members], logits.index_select(0, rows))
        # Alike in shape, so that a grid is at least half full each way.
        by_shape: dict[tuple[int, int], list[tuple[Prefilled, list[Generation]]]] = {}
        for result, members in zip(results, groups, strict=True):
            shape = (len(members) - 1).bit_length(), max(result.kv.shape[2], 128).bit_length()
            by_shape.setdefault(shape, []).append((result, members))
        for alike in by_shape.values():
            recurrent_state = [
                result.recurrent_state for result, members in alike for _ in members if result.recurrent_state
            ]
            keys = [(result.kv, members) for result, members in alike]
            self._decode_batches.append(
                DecodeBatch(keys, RecurrentState.joined(recurrent_state) if recurrent_state else None)
            )

    def _decode(self) -> None:
        decode_batches, sequences = self._decode_batches, self._running()
        sizes = [len(decode_batch.slots) for decode_batch in decode_batches]
        for decode_batch in decode_batches:
            decode_batch.make_room()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            if len(decode_batches) == 1:
                return decode_batches[0].attend(layer, q, k, v, scoring)
            parts = zip(decode_batches, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            return torch.cat([decode_batch.attend(layer, q, k, v, scoring) for decode_batch, q, k, v in parts])

        def recur(layer: int, inputs: Inputs) -> Tensor:
            parts = zip(decode_batches, inputs.x.split(sizes), inputs.gates.split(sizes), strict=True)
            return torch.cat(
                [decode_batch.recur(layer, replace(inputs, x=x, gates=gates)) for decode_batch, x, gates in parts]
            )

        more = {"recur": recur} if decode_batches[0].recurrent_state else {}
        newest = [(s.tokens[-1], s.first_position + len(s.tokens) - 1) for s in sequences]
        tokens, positions = torch.tensor(newest, device=decode_batches[0].own.device).T.contiguous()
        if (rows := len(sequences)) not in self._hidden:
            self._hidden = {
                rows: DenseStep(self.model, rows) if has_dense_step(self.model, rows) else self.model.hidden
            }
        with self._recording():
            extend(sequences, self.model.logits(self._hidden[rows](tokens, positions, attend, **more)))
        if self._routes:
            self._routes.decoded(sequences)
        self.computed_tokens += len(sequences)
