"""Keeps OpenMP's threads from spinning while other programs want the cores.

A thread spins while it waits for the others. That is quickest on an idle machine, but on a busy one it uses up the
time that the awaited thread needs. OpenMP reads its wait policy only when it loads. It does stop spinning whenever it
has more threads than there are cores, so an idle team serves as a switch. No result depends on it.
"""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread

_PERIOD_SECONDS = 0.5
_MOST_CORES = 64  # OpenMP ends the process if it cannot start a thread, and containers limit their number
_CONTENDED = 0.25  # seconds in the queue for a core, for each second on one

Times = dict[str, tuple[float, float]]  # each thread's seconds on a core and in the queue, since its start


def watch_contention(threads: int) -> None:
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    is_possible = Path("/proc/self/schedstat").exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    if threads > 1 and is_possible and not is_chosen and len(os.sched_getaffinity(0)) <= _MOST_CORES:
        _start(os.getpid())


@cache
def _start(process: int) -> None:
    """Once in each process: a fork has none of its parent's threads."""
    Thread(target=_watch, name="contention", daemon=True).start()


def _watch() -> None:
    release = None
    for is_contended in contention(_readings()):
        if is_contended and not release:
            Thread(target=_hold_idle_team, args=(release := Event(),), name="idle team", daemon=True).start()
        elif release and not is_contended:
            release.set()
            release = None


def contention(readings: Iterator[Times]) -> Iterator[bool]:
    """A verdict for each stretch of computing, by the thread that queued longest: all the others wait for it."""
    before = next(readings)
    for now in readings:
        ran, queued = (max(now[key][part] - before.get(key, (0, 0))[part] for key in now) for part in (0, 1))
        if ran >= _PERIOD_SECONDS / 4:  # a pause says nothing of the machine
            before = now
            yield queued > _CONTENDED * ran


def _readings() -> Iterator[Times]:
    while True:
        found: Times = {}
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # it may have just ended
                ran, queued, _ = (thread / "schedstat").read_text().split()
                found[thread.name] = int(ran) / 1e9, int(queued) / 1e9
        yield found
        time.sleep(_PERIOD_SECONDS)


def _hold_idle_team(release: Event) -> None:
    """The team ends with this thread."""
    library = ctypes.CDLL(None)
    library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    release.wait()
