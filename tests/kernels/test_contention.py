"""The switch that stops OpenMP's spinning. benchmarks/speed/busy.py measures what it gains."""

import ctypes
import os
import time
from threading import Event, Thread

import psutil
import pytest

from jumar.devices import contention


def test_only_time_spent_computing_gives_a_verdict():
    readings = [
        {"1": (9.0, 5.0), "2": (9.0, 0.0)},
        {"1": (9.5, 5.0), "2": (9.5, 0.01)},  # alone
        {"1": (9.8, 5.2), "2": (9.8, 0.1)},  # beside another program
        {"1": (9.81, 5.2), "2": (9.8, 0.1)},  # waiting for an environment
        {"1": (10.0, 5.2), "3": (0.2, 0.2)},  # one thread has ended, and a new one waits
        {"1": (10.5, 5.2), "3": (0.7, 0.2)},
    ]
    assert list(contention.contention(iter(readings))) == [False, True, True, False]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs OpenMP")
def test_the_idle_team_outnumbers_the_cores_and_ends_when_released():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    before, release = threads(), Event()
    Thread(target=contention._hold_idle_team, args=(release,), daemon=True).start()
    wait_until(lambda: len(threads() - before) > len(os.sched_getaffinity(0)))
    team = threads() - before
    release.set()
    wait_until(lambda: not team & threads())
