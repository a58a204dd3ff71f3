from collections.abc import Callable
from typing import Any

from jumar.types import Batch, Peers, Source


class FirstRanksSource:
    """A source that exists on the first rank only, as every rank sees it."""

    def __init__(
        self, source: Callable[[], Source], peers: Peers, sampling: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """`sampling` is like `peers.from_first`, with the other ranks lending a hand."""
        self._source, self._peers, self._sampling = source, peers, sampling
        self.finished, self._state = peers.from_first(self._position)

    def batch(self, step: int) -> Batch:
        batch, (self.finished, self._state) = self._sampling(lambda: (self._source().batch(step), self._position()))
        return batch

    def state(self) -> dict[str, Any]:
        return self._state

    def restore(self, state: dict[str, Any]) -> None:
        self._peers.from_first(lambda: self._source().restore(state))
        self.finished, self._state = self._peers.from_first(self._position)

    def _position(self) -> tuple[bool, dict[str, Any]]:
        return self._source().finished, self._source().state()
