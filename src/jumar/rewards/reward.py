"""What every reward is, and the two ways in which one runs: in worker processes, or on the caller's loop."""

import asyncio
import resource
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import psutil

from jumar.errors import InputError
from jumar.recipe.reward import GradingOptions
from jumar.rewards.nursery import describe
from jumar.rewards.workers import CallError, Pool, Workers, cores, late

T = TypeVar("T")
Row = dict[str, Any]

RULE_SECONDS = 10.0
OTHER_SECONDS = 120.0
WAITERS = 64
RULE_MEMORY = 1 << 30


class Reward(Protocol):
    def check(self, row: Row) -> None:
        """Raises InputError if no response to this row could be graded."""

    async def grade(self, response: str, row: Row) -> float: ...

    def close(self) -> None: ...


def processes(options: GradingOptions) -> int:
    return options.workers or min(cores(), 16)


def ground_truth(row: Row) -> Any:
    truth = row.get("ground_truth")
    if truth is None or (isinstance(truth, str | list | dict) and not truth) or not str(truth).strip():
        raise InputError(f"the row has no ground_truth (its columns: {', '.join(row)})")
    return truth


def after_thinking(response: str) -> str:
    """What follows the reasoning. A response that never stops thinking has said nothing."""
    return response.rpartition("</think>")[2].partition("<think>")[0].strip()


async def within(timeout: float, call: Callable[[], Awaitable[T]]) -> T:
    """Awaits someone else's code on this loop. However it fails, even by `sys.exit`, the result is a CallError."""

    async def guarded() -> T:
        try:
            return await call()
        except (Exception, SystemExit) as error:
            raise CallError(describe(error)) from error

    task = asyncio.ensure_future(guarded())
    try:
        # Not `wait_for`, which waits for ever on code that swallows its cancellation.
        if not (await asyncio.wait([task], timeout=timeout))[0]:
            raise late(timeout)
    finally:
        task.cancel()
    if task.cancelled():
        raise CallError("it was cancelled from within")
    return task.result()


class Rule:
    """A built-in that compares text. It runs in workers, since a model's text can make it arbitrarily slow."""

    def __init__(
        self,
        read: Callable[[Any], Any],
        score: Callable[[str, Any], float],
        options: GradingOptions,
        module: str,
    ) -> None:
        self._read, self._score = read, score
        self._timeout = options.timeout or RULE_SECONDS
        self._pool = Pool(Workers(module), processes(options), _limit_memory)

    def check(self, row: Row) -> None:
        self._read(ground_truth(row))

    async def grade(self, response: str, row: Row) -> float:
        return await self._pool.call(partial(self._score, response, self._read(ground_truth(row))), self._timeout)

    def close(self) -> None:
        self._pool.close()


def _limit_memory() -> None:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().vms + RULE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
