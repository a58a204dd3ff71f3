"""The one loop, which every rank runs for every task."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from jumar.learner.learner import Learner
from jumar.objectives.objective import Objective
from jumar.types import Metrics, Source


@dataclass
class Step:
    number: int
    metrics: Metrics
    last: bool


def run(
    source: Source,
    learner: Learner,
    objective: Objective,
    hooks: Sequence[Callable[[Step], None]],
    done: int = 0,
    observe: Callable[[int], AbstractContextManager[Any]] = lambda step: nullcontext(),
    source_phase: str = "data",
) -> int:
    """Takes the steps after `done`, and returns the number of the last."""
    while done != learner.steps and not source.finished:
        done += 1
        with observe(done):
            began = time.perf_counter()
            learner.meter.reset()
            with learner.meter.phase(source_phase):
                batch = source.batch(done)
            metrics = learner.step(batch, objective, done)
            metrics = {"step": done, **metrics, **batch.metrics, "seconds": time.perf_counter() - began}
        step = Step(done, metrics, last=done == learner.steps or source.finished)
        for hook in hooks:
            hook(step)
    return done
