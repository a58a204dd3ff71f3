"""Agentic RL's problems: an endless supply of seeded levels."""

from functools import partial
from typing import TYPE_CHECKING, Any

from jumar.recipe.env import EnvOptions
from jumar.rollout.problem import Problem
from jumar.seeds import derive_seed

if TYPE_CHECKING:
    from jumar.envs.session import Environments


class Levels:
    finished = False

    def __init__(self, environments: "Environments", held_out: list[tuple[EnvOptions, int]], seed: int) -> None:
        """`held_out` says how many levels of each environment to evaluate on. They don't depend on `seed`."""
        self._environments, self._seed, self._taken = environments, seed, 0
        self._held_out = [self._problem(entry, level, True) for entry, count in held_out for level in range(count)]

    def take(self, count: int) -> list[Problem]:
        numbers = range(self._taken, self._taken + count)
        self._taken += count
        return list(map(self._training_problem, numbers))

    def held_out(self) -> list[Problem]:
        return self._held_out

    def state(self) -> dict[str, Any]:
        return {"levels": self._taken}

    def restore(self, state: dict[str, Any]) -> None:
        self._taken = state["levels"]

    def _training_problem(self, number: int) -> Problem:
        entry = self._environments.pick(number, self._seed)
        # Questions are asked in turn, since drawing them at random would miss a third in each pass.
        level = number if entry.name == "tools" else derive_seed(self._seed, "level", number) >> 32
        return self._problem(entry, level, False)

    def _problem(self, entry: EnvOptions, level: int, held_out: bool) -> Problem:
        origin = f"{entry.tag}, {'held-out ' * held_out}level {level}"
        session = partial(self._environments.open, entry, held_out)
        return Problem(session, origin, entry.tag, level, windowed=entry.history != "whole")
