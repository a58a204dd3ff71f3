"""Batches made of fresh episodes."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from jumar.recipe.algorithm import AlgorithmOptions
from jumar.rollout.advantages import assign_advantages
from jumar.rollout.episode import Group, graded
from jumar.rollout.guards import Guards
from jumar.rollout.problem import Problem, Problems
from jumar.rollout.summary import summarise
from jumar.seeds import derive_seed
from jumar.types import Batch

Play = Callable[[list[Problem], int], list[Group]]  # from problems and a seed


class RolloutSource:
    def __init__(
        self,
        problems: Problems,
        play: Play,
        options: AlgorithmOptions,
        batch_size: int,
        seed: int,
        training: bool = True,
    ) -> None:
        self._problems, self._play, self._options, self._size, self._seed = problems, play, options, batch_size, seed
        self._guards = Guards(training)
        self.groups: list[Group] = []  # all that were played for the last batch

    @property
    def finished(self) -> bool:
        return self._problems.finished

    def batch(self, step: int) -> Batch:
        options = self._options
        self.groups, kept, wanted = [], [], self._size
        for attempt in range(options.refills + 1):
            if not (problems := self._problems.take(wanted - len(kept))):
                break
            wanted = wanted if attempt else len(problems)  # an epoch's last batch may be short
            played = self._play(problems, derive_seed(self._seed, "rollout", step, attempt))
            self.groups += played
            kept += [group for group in played if not options.refills or self._teaches(group)]
            if len(kept) == wanted:
                break
        assign_advantages(kept, options)
        self._mark_left_out(kept)
        self._guards.check(step, self.groups)

        metrics = summarise(self.groups)
        if options.refills:
            metrics |= {"groups_played": len(self.groups), "groups_kept": len(kept)}
        episodes = [episode for group in kept for episode in graded(group) if not episode.left_out]
        return Batch([(sample,) for episode in episodes for sample in episode.samples], metrics)

    def state(self) -> dict[str, Any]:
        return self._problems.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._problems.restore(state)

    def _teaches(self, group: Group) -> bool:
        return len({episode.reward for episode in graded(group)}) > 1 and self._right_difficulty(group)

    def _right_difficulty(self, group: Group) -> bool:
        bounds, episodes = self._options.difficulty, graded(group)
        return not bounds or not episodes or bounds[0] < fmean(episode.reward for episode in episodes) < bounds[1]

    def _mark_left_out(self, kept: list[Group]) -> None:
        """Masked episodes have already counted in their group's mean and deviation."""
        wanted = {id(group) for group in kept if self._right_difficulty(group)}
        for group in self.groups:
            for episode in graded(group):
                episode.left_out = id(group) not in wanted or (self._options.mask_cut_off and episode.cut_off)
