"""The ranks' CPU channel."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from jumar.errors import JumarError

T = TypeVar("T")

# A wait here may rightly last hours. The launcher, which can tell slow from stuck, is what ends a hung job.
PATIENCE = timedelta(days=365)
_SIZE, _BODY = 0, 1  # the two parts of a message


class FailedElsewhere(JumarError):
    """Stands for another rank's exception, which that rank reports itself."""


@contextmanager
def quietly() -> Iterator[None]:
    """For making groups. Under torch 2.10, gloo greets each one on every rank's standard output, and has no switch."""
    own, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 1)
        yield
    finally:
        os.dup2(own, 1)
        os.close(own)
        os.close(nowhere)


@quietly()
def _new_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


class GlooPeers:
    """The peers of an initialised torch.distributed, on a group of their own. Making one is a collective."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = _new_group()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        if self.rank:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, 0, self.group)
            theirs, failure = received[0]
            if failure:
                raise failure
            return theirs
        try:
            result = compute()
        except Exception as error:
            # Jumar's own errors keep their class, so that every rank takes the same way out.
            told = error if isinstance(error, JumarError) else FailedElsewhere(f"Rank 0 failed: {error!r}")
            dist.broadcast_object_list([(None, told)], 0, self.group)
            raise
        dist.broadcast_object_list([(result, None)], 0, self.group)
        return result


class Mail:
    """Messages between two ranks, at any time. One thread may send while another receives. Making one is collective."""

    def __init__(self) -> None:
        self._group = _new_group()

    def send(self, rank: int, message: Any) -> None:
        body = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        dist.send(torch.tensor([len(body)]), rank, self._group, tag=_SIZE)
        dist.send(body, rank, self._group, tag=_BODY)

    def receive(self, rank: int | None = None) -> Any:
        """The next message from that rank, or from any."""
        sender = dist.recv(size := torch.zeros(1, dtype=torch.int64), rank, self._group, tag=_SIZE)
        dist.recv(body := torch.empty(int(size), dtype=torch.uint8), sender, self._group, tag=_BODY)
        return pickle.loads(body.numpy().tobytes())
