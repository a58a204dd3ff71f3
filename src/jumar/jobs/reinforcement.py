"""RLVR and agentic RL: batches come from the policy's own episodes."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from jumar.jobs.arena import Arena, sampling_settings
from jumar.jobs.in_ranks import InRanks
from jumar.jobs.on_stations import OnStations, current_weights, sampler_guard
from jumar.jobs.reference_apart import WithReferenceApart
from jumar.jobs.task import Context, Evaluation, Task
from jumar.learner.learner import Learner
from jumar.objectives.policy_gradient import PolicyGradient
from jumar.recipe.algorithm import CorrectionOptions
from jumar.rollout.episode import Group
from jumar.rollout.first_rank import FirstRanksSource
from jumar.rollout.players import ModelPlayer
from jumar.rollout.problem import Problem
from jumar.rollout.runner import play_groups
from jumar.rollout.source import RolloutSource
from jumar.rollout.summary import summarise
from jumar.rollout.transcripts import transcript_lines
from jumar.seeds import derive_seed
from jumar.types import Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reinforcement(Task):
    """The first rank plays the episodes and holds the place in the data. The ranks or the stations sample for it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        recipe, peers, algorithm = context.recipe, context.mesh.peers, context.recipe.algorithm
        self.steps, self.evaluates = peers.from_first(self._open_arena)
        self.source = FirstRanksSource(lambda: self._rollouts, peers, self._sampling)
        if recipe.rollout.max_staleness and not algorithm.correction:
            algorithm = algorithm.model_copy(update={"correction": CorrectionOptions()})
        settings = algorithm, recipe.rollout.temperature, recipe.rollout.max_new_tokens, recipe.objective
        apart = context.site.placement.references
        self.objective = WithReferenceApart(context, *settings) if apart else PolicyGradient(*settings)

    def start(self, learner: Learner, done: int) -> None:
        context, self._done = self._context, done
        weights = partial(current_weights, learner.trainees["policy"].backend)
        self._engines = (
            OnStations(context, weights, learner) if context.site.placement.engines else InRanks(context, learner)
        )
        if context.is_first:
            self._arena.stage.poll = self._engines.poll

    def check(self, step: int, metrics: Metrics) -> None:
        context, self._done = self._context, step
        # The ranks' own sampler has nothing that could go stale, and is held only to a limit that the recipe sets.
        if context.site.placement.engines or context.recipe.rollout.guard.max_gap != "auto":
            sampler_guard(context).check_step(step, metrics.get("logprob_gap", 0.0), self._engines.renormalises)

    def evaluate(self) -> Evaluation:
        playing: asyncio.Task[list[Group]] | None = None  # it outlasts a lost engine
        samples: list[dict[str, Any]] = []  # only the first rank needs them

        def play_held_out() -> Metrics:
            nonlocal playing
            arena, seed = self._arena, derive_seed(self._context.recipe.seed, "eval")
            playing = playing or arena.stage.start(self._play(arena.problems.held_out(), seed, held_out=True))
            samples.extend(transcript_lines(groups := arena.stage.wait(playing)))
            return summarise(groups, pass_at_k=True)

        return Evaluation(self._sampling(play_held_out), samples)

    def record(self, step: int) -> None:
        if self._context.recipe.rollout.dump:
            self._context.folder.write_lines(f"rollouts/step-{step}.jsonl", transcript_lines(self._rollouts.groups))

    def _open_arena(self) -> tuple[int | None, bool]:
        context, recipe = self._context, self._context.recipe
        placement = context.site.placement
        for row in placement.table() if placement.stations or placement.critics else ():
            log.info("%s", row)
        self._arena = arena = Arena(recipe, context.chat, context.stop, context.cleanup, context.site)
        sizes = recipe.train.batch_size, recipe.seed, arena.steps, recipe.rollout.max_staleness
        self._rollouts = RolloutSource(arena.problems, arena.stage, self._play, recipe.algorithm, *sizes)
        return arena.steps, bool(arena.problems.held_out())

    def _sampling(self, play: Callable[[], T]) -> T:
        """Runs `play` on the first rank, with the present weights sampling, and returns its result on all."""

        def on_stage() -> T:
            with self._arena.stage.held():
                return play()

        return self._engines.run(self._done, on_stage)

    async def _play(self, problems: list[Problem], seed: int, held_out: bool = False) -> list[Group]:
        context, recipe = self._context, self._context.recipe
        settings = sampling_settings(recipe, context.assets.stop_tokens, held_out)
        player = partial(ModelPlayer, self._engines.sampler, context.chat, settings, recipe.data.max_length)
        size = recipe.rollout.eval.samples if held_out else recipe.rollout.group_size
        return await play_groups(problems, size, lambda session, seed: player(seed), seed)
