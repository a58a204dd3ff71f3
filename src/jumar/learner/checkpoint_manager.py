"""A run's checkpoints. Each is written by a thread, under a hidden name until it is complete."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jumar.errors import InputError, JumarError, first_line
from jumar.learner.backends.backend import State
from jumar.learner.checkpoint import Checkpoint, Part, flush_to_disk, write_checkpoint
from jumar.parallel.cpu_group import FailedElsewhere, GlooGroup
from jumar.parallel.mesh import Mesh
from jumar.runs.manifest import Damaged, delete_checkpoint, saved_steps, set_aside, step_of
from jumar.status import tracked
from jumar.types import SingleProcess

log = logging.getLogger(__name__)

Best = Callable[[list[int]], int | None]


class _Staged(NamedTuple):
    state: State  # in host memory, once `copied` has passed
    copied: Any  # an event of the device


class CheckpointManager:
    def __init__(self, folder: Path, mesh: Mesh, keep: int, best: Best = lambda steps: None) -> None:
        """Keeps the newest `keep`, and the one that `best` picks from the saved steps."""
        self.folder, self.mesh, self.keep = folder, mesh, keep
        self._best = best
        self._undeletable: set[Path] = set()
        # The background thread has a channel of its own, since calls on one must come in the same order everywhere.
        self._writers = GlooGroup() if mesh.cpu_group.size > 1 else SingleProcess()
        self._all_writers = mesh.critic_channel.writers if mesh.critic_channel else self._writers
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. Damaged ones after it are set aside, not deleted."""
        cpu_group, damaged = self.mesh.cpu_group, {}
        for path in reversed(cpu_group.run_on_rank0(self._tidy)):
            try:
                checkpoint = cpu_group.run_on_rank0(partial(Checkpoint, path))
                checkpoint.verify(cpu_group)
            except Damaged as error:
                damaged[path] = error
                continue
            for bad, error_found in damaged.items():
                log.warning(
                    "%s is damaged: %s. That checkpoint is skipped, and %s is used.", bad.name, error_found, path.name
                )
            cpu_group.gather(None)  # no rank is still reading them
            cpu_group.run_on_rank0(lambda: [set_aside(bad, "damaged-") for bad in damaged])
            return checkpoint
        if damaged:
            raise InputError(
                f"No checkpoint in {self.folder} is complete: {next(iter(damaged.values()))}. Restore one from a "
                "backup, or move the checkpoints elsewhere to start again."
            )
        return None

    def save(self, step: int, state: State, manifest: dict[str, Any], write_metadata: Callable[[Path], None]) -> None:
        """Returns once the copies to host memory are queued or, on a CPU, once the checkpoint is written."""
        staged = self._staged(state)
        # Not in the background, where the tokenizer would be in use.
        with self._explained(step):
            self.mesh.cpu_group.run_on_rank0(partial(_begin, self._hidden(step), write_metadata))
        self._writing = self._thread.submit(self._write, step, "tensors", staged, {"step": step, **manifest})
        if self.mesh.critic_channel:
            self.mesh.critic_channel.ask("save", step)
        self._wait_unless_copied()

    def add_to(self, step: int, state: State) -> None:
        """On the critic's own ranks, their part of the save that the trainer's have begun."""
        self._writing = self._thread.submit(self._write, step, "critic", self._staged(state), {})
        self._wait_unless_copied()

    def poll(self) -> None:
        """A collective. Raises, on all ranks at once, if the save under way has failed."""
        if self._writing and all(self.mesh.cpu_group.gather(self._writing.done())):
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def steps(self) -> list[int]:
        return [step_of(path) for path in saved_steps(self.folder)]

    def prune(self) -> None:
        """On the first rank."""
        best = self._best(self.steps())
        for old in saved_steps(self.folder)[: -self.keep]:
            if step_of(old) == best or old in self._undeletable:
                continue
            try:
                delete_checkpoint(old)
            except (OSError, InputError) as error:
                self._undeletable.add(old)
                log.warning(
                    "%s could not be deleted: %s.", old, error.strerror if isinstance(error, OSError) else error
                )

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _hidden(self, step: int) -> Path:
        return self.folder / f".step-{step}.partial"

    def _staged(self, state: State) -> _Staged:
        """The copies go to pinned memory. They are on the training's own stream, so no later update overtakes them."""
        self.wait()
        copy = self.mesh.device.saves_in_background
        copies = {key: tensor.detach().to("cpu", copy=copy, non_blocking=True) for key, tensor in state.items()}
        copied = torch.get_device_module(self.mesh.device.torch.type).Event()
        copied.record()
        return _Staged(copies, copied)

    def _wait_unless_copied(self) -> None:
        if not self.mesh.device.saves_in_background:
            self.wait()

    def _write(self, step: int, part: Part, staged: _Staged, manifest: dict[str, Any]) -> None:
        size = sum(prod(tensor.size()) * tensor.dtype.itemsize for tensor in staged.state.values())  # of all ranks
        with (
            self._explained(step),
            tracked(f"Saving step {step}", lambda: (_bytes_in(self._hidden(step) / part), size)),
        ):
            self.mesh.device.activate()
            staged.copied.synchronize()
            write_checkpoint(self._hidden(step), part, staged.state, manifest, self._writers, self._all_writers)
            self._all_writers.run_on_rank0(lambda: self._publish(step))

    def _publish(self, step: int) -> None:
        if self.path(step).exists():  # with nothing but the user's files
            log.warning(
                "%s already existed, and was renamed to %s.", self.path(step), set_aside(self.path(step), "kept-").name
            )
        self._hidden(step).rename(self.path(step))
        flush_to_disk(self.folder)
        self.prune()

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except FailedElsewhere:
            raise
        except Exception as error:
            if self._all_writers.size > 1 and "gloo" in str(error):  # a rank is gone, which is not the disk's fault
                raise
            reason = first_line(error)
            reason = "the disk is full" if os.strerror(errno.ENOSPC) in reason else reason
            if self._all_writers.rank == 0:
                shutil.rmtree(self._hidden(step), ignore_errors=True)
            kept = "There is no earlier checkpoint."
            if earlier := saved_steps(self.folder):
                kept = f"{earlier[-1]} is intact, and the same command resumes from it."
            raise JumarError(f"The checkpoint of step {step} could not be written: {reason}. {kept}") from error

    def _tidy(self) -> list[Path]:
        for leftover in self.folder.glob(".step-*"):
            if re.fullmatch(r"\.step-\d+(\.partial|-[0-9a-f]{6})", leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        return saved_steps(self.folder)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*"))


def _begin(hidden: Path, write_metadata: Callable[[Path], None]) -> None:
    hidden.mkdir(parents=True)
    write_metadata(hidden / "assets")
