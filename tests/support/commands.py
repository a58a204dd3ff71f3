"""Runs the real command line in processes forked from one that has done the imports, with faults at chosen calls."""

import gc
import json
import os
import pkgutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from tests.support import ranks

PATIENCE = 600  # seconds; only a fault takes this long

_PORTS = ExitStack()


@dataclass
class Fault:
    """Does `action` at the `call`th call of `target`, written as "module:Class.method", on one rank, once."""

    target: str
    action: Any
    call: int = 1
    rank: int = 0
    after: bool = False  # once the call has returned
    repeats: bool = False  # also after a restart

    def install(self, marker):
        path, _, name = self.target.replace(":", ".").rpartition(".")
        owner, calls = pkgutil.resolve_name(path), count(1)
        original = getattr(owner, name)

        def faulty(*args, **keywords):
            due = int(os.environ.get("RANK", 0)) == self.rank and next(calls) == self.call
            result = original(*args, **keywords) if self.after else None
            if due and (self.repeats or not marker.exists()):
                marker.touch()
                self.action()
            return result if self.after else original(*args, **keywords)

        setattr(owner, name, faulty)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    while True:
        time.sleep(1)


def explode():
    raise ZeroDivisionError("the first fault")


def signal_command(number):
    """To the command's whole process group, as a terminal or a scheduler sends it."""
    os.killpg(int(os.environ["COMMAND_ID"]), number)


def stop_command(number=signal.SIGTERM):
    """Returns once the signal has reached this rank, so that the step under way is the last."""
    signal_command(number)
    until_stopping()


def until_stopping():
    while not signal.getsignal(signal.SIGTERM).__self__.raised:
        time.sleep(0.01)


class Command:
    def __init__(self, *arguments, faults=(), environment=None, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._files, self._faults = Path(self._folder.name), len(faults)
        context = ranks.forks()
        settings = [str(argument) for argument in arguments], faults, environment or {}, prepare, self._files
        self._process = context.Process(target=_main, args=settings)
        self._process.start()

    def wait(self):
        """Also checks that every fault struck, and that no process is left."""
        self._process.join(PATIENCE)
        self.status = self._process.exitcode
        deadline = time.monotonic() + (0 if self.status is None else 60)
        while (left := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        self.out, self.err = ((self._files / name).read_text() for name in ("out", "err"))
        assert not left, f"{left} still ran:\n{self.out}\n{self.err}"
        assert len(list(self._files.glob("fault-*"))) == self._faults, f"a fault did not strike:\n{self.err}"
        self._folder.cleanup()
        return self

    def succeeds(self):
        assert self.wait().status == 0, self.err
        return self

    def fails(self, status, *words):
        """With one message and no traceback."""
        assert self.wait().status == status, self.err
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        assert all(word in self.err for word in words), self.err
        return self

    def _processes(self):
        """Whatever the command started has inherited its standard error."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/fd/2").readlink() == self._files / "err":
                    found.append(process)
        return found


def _main(arguments, faults, environment, prepare, files):
    gc.freeze()
    os.setsid()
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(files / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.update({name: str(value) for name, value in environment.items()}, COMMAND_ID=str(os.getpid()))
    if faults:  # They meet an accelerator's way of saving, which has more to go wrong.
        pkgutil.resolve_name("jumar.devices.cpu:Cpu").saves_in_background = True
    for number, fault in enumerate(faults):
        fault.install(files / f"fault-{number}")
    if prepare:
        prepare()
    from jumar.cli import main

    sys.argv = ["jumar", *arguments]
    main()


def free_port():
    """It stays reserved, or another test's ranks could draw it before its server starts."""
    from jumar.launch.nodes import reserved_port

    return _PORTS.enter_context(reserved_port("127.0.0.1"))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
