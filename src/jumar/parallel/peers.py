"""The ranks' CPU channel."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from jumar.errors import JumarError

T = TypeVar("T")

# A wait here may rightly last hours. The launcher, which can tell slow from stuck, is what ends a hung job.
PATIENCE = timedelta(days=365)


class FailedElsewhere(JumarError):
    """Stands for another rank's exception, which that rank reports itself."""


class GlooPeers:
    """The peers of an initialised torch.distributed, on a group of their own. Making one is a collective."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=PATIENCE)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        if self.rank:
            dist.broadcast_object_list(received := [None], 0, self.group)
            result, error = received[0]  # type: ignore[misc]
            if error:
                raise error
            return result
        try:
            result = compute()
        except Exception as error:
            # Jumar's own errors keep their class, so that every rank takes the same way out.
            told = error if isinstance(error, JumarError) else FailedElsewhere(f"Rank 0 failed: {error!r}")
            dist.broadcast_object_list([(None, told)], 0, self.group)
            raise
        dist.broadcast_object_list([(result, None)], 0, self.group)
        return result
