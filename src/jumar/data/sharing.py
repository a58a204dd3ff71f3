"""Divides work between the ranks, so that a failure on one leaves none of them waiting."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jumar.errors import JumarError
from jumar.types import Peers, T

R = TypeVar("R")


def together(peers: Peers, work: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank's work fails, all raise."""
    if peers.size == 1:
        return [work()]
    outcome: Any
    try:
        outcome = work()
    except JumarError as error:
        outcome = error
    except Exception:
        outcome = JumarError(f"Rank {peers.rank} failed to read its share of the data:\n{traceback.format_exc()}")
    outcomes = peers.gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, JumarError):
            raise outcome
    return outcomes


def divided(peers: Peers, work: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """`work` of each task, in order, on every rank. Task k is done by rank k % size."""
    shares = together(peers, lambda: [work(task) for task in tasks[peers.rank :: peers.size]])
    return [shares[number % peers.size][number // peers.size] for number in range(len(tasks))]
