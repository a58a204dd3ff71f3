"""How many tokens go through the device at once, and what each pass trades for memory. Imports no torch."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, inf

from jumar.devices.hardware import efficient_tokens, enough_tokens
from jumar.learner.cost import CostModel, PassPlan
from jumar.learner.memory_estimate import NO_TEACHER, TeacherBytes
from jumar.packing.packer import PackOptions
from jumar.packing.rounds import PackedBatch, Rounds
from jumar.recipe.train import TrainOptions

_FEWEST_TOKENS = 256
_USUAL_PASSES = 8  # of an update, while its size is not known
_AS_QUICK = 1.01  # of such plans, the one that gathers least again is safest: a real network may be slower
_WORTH_GROWING = 1.05  # past the size at which a device computes at full speed, to hide the weights' traffic


@dataclass(frozen=True)
class Budget:
    """Tokens are those of one device. Every choice follows from the recipe, the model and the kind and size of the
    devices, and so is the same on every rank and at every start."""

    options: TrainOptions
    cost: CostModel
    room: int  # bytes, for activations and for weights that stay gathered
    teacher: TeacherBytes = NO_TEACHER
    backward: bool = True  # False for passes that only score

    @cached_property
    def scoring(self) -> "Budget":
        return replace(self, backward=False)

    @property
    def share_prefixes(self) -> bool:
        return self.options.share_prefixes

    @cached_property
    def micro_tokens(self) -> int:
        """The size at which short samples take the least time a token."""
        if isinstance(self.options.micro_tokens, int):
            return self.options.micro_tokens
        efficient = efficient_tokens(self.cost.cluster.kind)
        sizes = {*self._turning_points, *(efficient * eighths // 8 for eighths in range(1, 9))}
        usual = {max(min(size, efficient, self.most_tokens), _FEWEST_TOKENS) for size in sizes}
        best = min(sorted(usual), key=self._seconds_a_token)
        for size in () if self.enough_tokens else (3 * efficient // 2, 2 * efficient, 3 * efficient):
            if size <= self.most_tokens and _WORTH_GROWING * self._seconds_a_token(size) < self._seconds_a_token(best):
                best = size
        return best

    @property
    def enough_tokens(self) -> int | None:
        """Micro-batches grow past this only to share more. An expert sees only its share of the tokens."""
        enough = enough_tokens(self.cost.cluster.kind) if self.options.micro_tokens == "auto" else None
        return enough and enough * self.cost.expert_spread

    @cached_property
    def most_tokens(self) -> int:
        """What memory holds, for passes that may outgrow `micro_tokens`. A number in the recipe is never outgrown."""
        return self._tokens_that_fit(self.leanest) if self.options.micro_tokens == "auto" else 0

    @property
    def recompute_above(self) -> float:
        """The size of micro-batch from which some blocks must be recomputed."""
        if self._recompute == "auto":
            return self._tokens_that_fit(PassPlan(gathered=self._gathered_choices[0]))
        return 0 if self._recompute else inf

    @property
    def leanest(self) -> PassPlan:
        """The least memory that the recipe allows."""
        return self._least_recomputed(self.room + self.cost.late_bytes + 1, self._gathered_choices[0])

    def plan(self, tokens: int, cost: float | None = None, passes: int = _USUAL_PASSES) -> PassPlan:
        """The quickest way to run a pass of this size, as one of an update's `passes`; the leanest, if none fits."""
        return self._remembered_plan(tokens, cost or tokens, passes)

    def pass_bytes(self, tokens: int, plan: PassPlan) -> int:
        """What it takes of `room`: the activations that idle buffers can't hold, and the weights that stay gathered."""
        activations = ceil(tokens * self._token_bytes(plan))
        return max(activations - self.cost.late_bytes, 0) + self.cost.gathered_bytes(plan.gathered)

    def pass_seconds(self, tokens: int, cost: float, plan: PassPlan, passes: int = _USUAL_PASSES) -> float:
        """With its share of gathering the weights that stay."""
        return self.cost.seconds(tokens, cost, plan, plan.gathered * (1 - 1 / passes), self.backward)

    def round_plans(self, rounds: Rounds) -> list[PassPlan]:
        """One for all ranks in each round, since they must run the same collectives."""
        return [self.plan(*self.fullest(loads), passes=len(rounds)) for loads in rounds]

    def fullest(self, loads: list[PackedBatch]) -> tuple[int, float]:
        """The most tokens, and the highest cost, that a device has in this round."""
        sequence = self.cost.layout.sequence
        return ceil(max([load.tokens for load in loads]) / sequence), max([load.cost for load in loads]) / sequence

    def seconds(self, rounds: Rounds) -> float:
        total, held = 0.0, 0
        for tokens, cost in map(self.fullest, rounds):
            plan = self.plan(tokens, cost, len(rounds))
            total += self.cost.seconds(tokens, cost, plan, held, self.backward)
            held = plan.gathered
        return total

    @property
    def update_seconds(self) -> float:
        """Of the traffic that an update has once, whatever its passes."""
        return self.cost.transfer_seconds(self.cost.update_traffic())

    @cached_property
    def packing(self) -> PackOptions:
        sequence = self.cost.layout.sequence
        enough = self.enough_tokens if self.backward else None  # it saves activations, and scoring keeps none
        options = PackOptions(
            self.micro_tokens * sequence, self.share_prefixes, enough and enough * sequence, self.most_tokens * sequence
        )
        if self.cost.cluster.kind == "cpu":  # its time does not follow FLOPs closely enough to be worth modelling
            return options
        # Long samples hide more traffic a token, and so may be quicker in smaller passes that recompute nothing.
        smaller = {size for size in self._turning_points if self.micro_tokens / 4 <= size < 0.9 * self.micro_tokens}
        others = (*sorted(smaller), min(5 * self.micro_tokens // 4, self.most_tokens)) if self.most_tokens else ()
        budgets = tuple(size * sequence for size in others if size > 0)
        return replace(options, other_budgets=budgets, parity=self.cost.parity, seconds=self.seconds)

    @cached_property
    def _remembered_plan(self) -> Callable[[int, float, int], PassPlan]:
        """The ways to deal a step, which the packer compares, have most rounds in common."""
        return lru_cache(4096)(self._quickest_plan)

    def _quickest_plan(self, tokens: int, cost: float, passes: int) -> PassPlan:
        plans = [self._least_recomputed(tokens, gathered) for gathered in self._gathered_choices]
        fitting = [plan for plan in plans if self.pass_bytes(tokens, plan) <= self.room] or plans[:1]
        seconds = [self.pass_seconds(tokens, cost, plan, passes) for plan in fitting]
        limit = _AS_QUICK * min(seconds)
        return [plan for plan, own in zip(fitting, seconds, strict=True) if own <= limit][-1]

    @property
    def _recompute(self) -> bool | str:
        return self.backward and (self.options.offload_activations or self.options.recompute)

    @cached_property
    def _gathered_choices(self) -> list[int]:
        """From the fewest blocks."""
        cost, keep = self.cost, self.cost.layout.keep_gathered
        if not (cost.can_keep_gathered and keep) or (keep == "auto" and cost.cluster.kind == "cpu"):
            return [0]
        return [cost.layers] if keep is True else sorted({cost.layers * eighths // 8 for eighths in range(9)})

    @cached_property
    def _turning_points(self) -> set[int]:
        """The largest passes that recompute no more than they have to, with few or many weights gathered."""
        choices = self._gathered_choices
        gathered = {choices[0], choices[len(choices) // 2], choices[-1]}
        return {self._tokens_that_fit(self._least_recomputed(0, blocks)) for blocks in gathered}

    def _least_recomputed(self, tokens: int, gathered: int) -> PassPlan:
        if self._recompute != "auto":
            return PassPlan(self.cost.layers if self._recompute else 0, 0, gathered)
        free = self.room - self.cost.gathered_bytes(gathered)
        room = free + self.cost.late_bytes if free >= 0 else -1
        level = bisect_left(self._levels[:-1], True, key=lambda own: tokens * own[1] <= room)
        return self._levels[level][0]._replace(gathered=gathered)

    @cached_property
    def _levels(self) -> list[tuple[PassPlan, float]]:
        """With a token's bytes: more and more blocks are recomputed but for their attention, and only then that too."""
        most = max(self.cost.layers - 1, 1)
        plans = [PassPlan(min(level, most), min(level, 2 * most - level)) for level in range(2 * most + 1)]
        return [(plan, self._token_bytes(plan)) for plan in plans]

    def _token_bytes(self, plan: PassPlan) -> float:
        one_block_at_a_time = not self.backward or self.options.offload_activations
        own = self.cost.footprint.offloaded_activations if one_block_at_a_time else self.cost.token_bytes(plan)
        return max(own, self.teacher.in_its_pass) + self.teacher.kept

    def _tokens_that_fit(self, plan: PassPlan) -> int:
        room = self.room - self.cost.gathered_bytes(plan.gathered)
        return int((room + self.cost.late_bytes) // self._token_bytes(plan)) if room > 0 else 0

    def _seconds_a_token(self, tokens: int) -> float:
        return self.pass_seconds(tokens, tokens, self.plan(tokens)) / tokens
