"""A learner whose critic is on other ranks, and works there while these ranks work on the policy."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from jumar.learner.backends.backend import State
from jumar.learner.learner import Learner, Update, Updated
from jumar.learner.trainee import Trainee
from jumar.models.plan import Role
from jumar.objectives.objective import Objective
from jumar.parallel.bridge import Bridge
from jumar.recipe.train import OptimizerOptions
from jumar.types import Batch, Metrics, Unit


class WithCriticApart(Learner):
    def __init__(
        self, trainees: dict[Role, Trainee], options: OptimizerOptions, steps: int | None, seed: int, bridge: Bridge
    ) -> None:
        super().__init__(trainees, options, steps, seed)
        self._bridge = bridge
        self._being_scored: Sequence[Unit] | None = None

    def step(self, batch: Batch, objective: Objective, step: int) -> Metrics:
        if batch.units:
            self._begin_scoring(batch.units)  # so that it runs beside the passes of the policy and the reference
        return super().step(batch, objective, step)

    def score(self, role: Role, units: Sequence[Unit], temperature: float = 1.0) -> list[NDArray[np.float32]]:
        if role != "critic":
            return super().score(role, units, temperature)
        if units is not self._being_scored:
            self._begin_scoring(units)
        self._being_scored = None
        with self.meter.phase("wait"):
            return self._bridge.answer()

    def update(self, updates: Sequence[Update], step: int) -> dict[Role, Updated]:
        with self.meter.phase("wait"):
            self._bridge.ask("update", [update for update in updates if update.role == "critic"], step)
        own = super().update([update for update in updates if update.role != "critic"], step)
        with self.meter.phase("wait"):
            return own | self._bridge.answer()

    def restore(self, fill: Callable[[State], None]) -> None:
        self._bridge.ask("restore", fill)
        super().restore(fill)

    def _begin_scoring(self, units: Sequence[Unit]) -> None:
        with self.meter.phase("wait"):
            self._bridge.ask("score", "critic", units)
        self._being_scored = units
