"""Sampling by the trainer's own ranks, from the trainer's own weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from jumar.jobs.learners import spare_bytes
from jumar.jobs.samplers import built_in_sampler
from jumar.jobs.task import Context
from jumar.learner.learner import Learner
from jumar.parallel.peers import Mail
from jumar.rollout.routing import Router, serve
from jumar.types import Sampler

T = TypeVar("T")


class InRanks:
    renormalises = False

    def __init__(self, context: Context, learner: Learner) -> None:
        self._context, self._policy, peers = context, learner.trainees["policy"].backend, context.mesh.peers
        self._mail = Mail() if peers.size > 1 else None
        spare = spare_bytes(context.mesh, [trainee.backend for trainee in learner.trainees.values()])
        self._own = built_in_sampler(context.recipe, context.assets, context.mesh.device, spare)
        context.cleanup.callback(self._own.close)
        self._router = self._mail and Router(self._own, self._mail, peers.size)
        self.sampler: Sampler = self._router or self._own

    def poll(self) -> None:
        return

    def run(self, version: int, play: Callable[[], T]) -> T:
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
