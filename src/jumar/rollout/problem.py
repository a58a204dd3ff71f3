from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from jumar.types import Passage, Session


@dataclass(frozen=True)
class Problem:
    """A question or a level. Every member of a group opens its own session on it."""

    open: Callable[[], Session]
    origin: str
    tag: str | None = None
    seed: int = 0
    opening: Passage | None = None  # the first prompt, if it is already rendered
    windowed: bool = False  # each turn has a prompt of its own


class Problems(Protocol):
    @property
    def finished(self) -> bool: ...

    def take(self, count: int) -> list[Problem]: ...

    def held_out(self) -> list[Problem]: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...
