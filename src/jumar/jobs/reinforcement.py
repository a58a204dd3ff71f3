"""RLVR and agentic RL: batches come from the policy's own episodes."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from jumar.jobs.arena import Arena, sampling_settings
from jumar.jobs.learners import spare_bytes
from jumar.jobs.samplers import built_in_sampler
from jumar.jobs.task import Context, Evaluation, Task
from jumar.learner.learner import Learner
from jumar.objectives.policy_gradient import PolicyGradient
from jumar.parallel.peers import Mail
from jumar.rollout.episode import Group
from jumar.rollout.first_rank import FirstRanksSource
from jumar.rollout.players import ModelPlayer
from jumar.rollout.problem import Problem
from jumar.rollout.routing import Router, serve
from jumar.rollout.source import RolloutSource
from jumar.rollout.summary import summarise
from jumar.rollout.transcripts import transcript_lines
from jumar.seeds import derive_seed
from jumar.types import Metrics

T = TypeVar("T")


class Reinforcement(Task):
    """The first rank plays the episodes and holds the place in the data. Every rank samples for it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        recipe, peers = context.recipe, context.mesh.peers
        self._mail = Mail() if peers.size > 1 else None
        self.steps, self.evaluates = peers.from_first(self._open_arena)
        self.source = FirstRanksSource(lambda: self._rollouts, peers, self._sampling)
        self.objective = PolicyGradient(recipe.algorithm, recipe.rollout.temperature, recipe.rollout.max_new_tokens)

    def start(self, learner: Learner, done: int) -> None:
        context, self._policy = self._context, learner.trainees["policy"].backend
        spare = spare_bytes(context.mesh, [trainee.backend for trainee in learner.trainees.values()])
        self._own = built_in_sampler(context.recipe, context.assets, context.mesh.device, spare)
        context.cleanup.callback(self._own.close)
        self._router = self._mail and Router(self._own, self._mail, context.mesh.peers.size)

    def evaluate(self) -> Evaluation:
        def play_held_out() -> Metrics:
            groups = self._play(self._arena.problems.held_out(), derive_seed(self._context.recipe.seed, "eval"), True)
            samples.extend(transcript_lines(groups))
            return summarise(groups, pass_at_k=True)

        samples: list[dict[str, Any]] = []  # only the first rank needs them
        return Evaluation(self._sampling(play_held_out), samples)

    def record(self, step: int) -> None:
        if self._context.recipe.rollout.dump:
            self._context.folder.write_lines(f"rollouts/step-{step}.jsonl", transcript_lines(self._rollouts.groups))

    def _open_arena(self) -> tuple[int | None, bool]:
        context, recipe = self._context, self._context.recipe
        self._arena = arena = Arena(recipe, context.chat, context.stop, context.cleanup)
        play = partial(self._play, held_out=False)
        self._rollouts = RolloutSource(arena.problems, play, recipe.algorithm, recipe.train.batch_size, recipe.seed)
        return arena.steps, bool(arena.problems.held_out())

    def _sampling(self, play: Callable[[], T]) -> T:
        """Runs `play` on the first rank, with every rank's engine at its service, and returns its result on all."""

        def connected() -> T:
            with self._router.connected() if self._router else nullcontext():
                return play()

        context = self._context
        with (
            self._own.serving(self._policy.whole_model()) as engine,
            # An idle engine waits for rewards, environments or other ranks, which may take any time.
            context.pulse.following(lambda: engine.computed_tokens if engine.busy else None),
        ):
            if self._mail and not context.is_first:
                serve(self._own, self._mail)
            return context.mesh.peers.from_first(connected)

    def _play(self, problems: list[Problem], seed: int, held_out: bool) -> list[Group]:
        context, recipe = self._context, self._context.recipe
        settings = sampling_settings(recipe, context.assets.stop_tokens, held_out)
        player = partial(ModelPlayer, self._router or self._own, context.chat, settings, recipe.data.max_length)
        size = recipe.rollout.eval.samples if held_out else recipe.rollout.group_size
        return self._arena.play(problems, size, lambda session, seed: player(seed), seed)
