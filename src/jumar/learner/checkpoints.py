"""A run's checkpoints. Each is written in the background, under a hidden name until it is complete."""

import logging
import re
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from jumar.errors import InputError, JumarError
from jumar.learner.backends.backend import State
from jumar.learner.checkpoint import Checkpoint, Damaged, Writer, flush_to_disk
from jumar.parallel.mesh import Mesh

log = logging.getLogger(__name__)


def saved_steps(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


class Checkpoints:
    def __init__(self, folder: Path, mesh: Mesh, keep: int) -> None:
        self.folder, self.mesh, self.keep = folder, mesh, keep
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. Damaged ones after it are set aside, not deleted."""
        peers, damaged = self.mesh.peers, {}
        for path in reversed(peers.from_first(self._tidy)):
            try:
                checkpoint = Checkpoint(path)
                checkpoint.verify(peers)
            except Damaged as error:
                damaged[path] = error
                continue
            for bad, error_found in damaged.items():
                log.warning("%s is damaged: %s. It is set aside, and %s is used.", bad.name, error_found, path.name)
            peers.gather(None)  # no rank is still reading them
            peers.from_first(lambda: [bad.rename(_unused(bad, "damaged-")) for bad in damaged])
            return checkpoint
        if damaged:
            raise InputError(
                f"No checkpoint in {self.folder} is whole: {next(iter(damaged.values()))}. "
                "Restore one from a backup, or move them away to start again."
            )
        return None

    def save(self, step: int, state: State, manifest: dict[str, Any], write_assets: Callable[[Path], None]) -> None:
        """Returns once the tensors are copied to host memory."""
        self.wait()
        partial = self.folder / f".step-{step}.partial"
        try:
            self.mesh.peers.from_first(lambda: (partial.mkdir(parents=True), write_assets(partial / "assets")))
        except Exception as error:
            raise self._failed(step, partial, error) from error
        staged = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
        self._writing = self._thread.submit(self._write, step, staged, partial, {"step": step, **manifest})

    def poll(self) -> None:
        """Raises if the save under way has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _write(self, step: int, state: State, partial: Path, manifest: dict[str, Any]) -> None:
        try:
            writer = Writer(partial, manifest, lambda: self._publish(partial, step))
            dcp.save(state, storage_writer=writer, no_dist=True)
        except CheckpointException as error:
            raise self._failed(step, partial, next(iter(error.failures.values()))[0]) from None
        except OSError as error:
            raise self._failed(step, partial, error) from None

    def _publish(self, partial: Path, step: int) -> None:
        partial.rename(self.path(step))
        flush_to_disk(self.folder)
        for old in saved_steps(self.folder)[: -self.keep]:
            shutil.rmtree(old.rename(_unused(old, ".")))

    def _failed(self, step: int, partial: Path, cause: BaseException) -> JumarError:
        free = shutil.disk_usage(self.folder.parent).free
        shutil.rmtree(partial, ignore_errors=True)
        # torch reports a full disk as a fault of its own writer.
        reason = "the disk is full" if free < 1 << 20 else str(cause.__context__ or cause).splitlines()[0]
        earlier = saved_steps(self.folder)
        kept = (
            f"{earlier[-1]} is intact, and the same command resumes from it." if earlier else "There is no earlier one."
        )
        return JumarError(f"The checkpoint of step {step} could not be written: {reason}. {kept}")

    def _tidy(self) -> list[Path]:
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return saved_steps(self.folder)


def _unused(path: Path, prefix: str) -> Path:
    return path.with_name(f"{prefix}{path.name}-{uuid.uuid4().hex[:6]}")
