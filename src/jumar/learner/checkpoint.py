"""One checkpoint: tensors in torch's distributed format, the model's assets, and a manifest."""

import json
import os
import pickle
import warnings
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from jumar.errors import InputError
from jumar.learner.backends.backend import State
from jumar.types import Alone, Peers

FORMAT = 1
MANIFEST = "manifest.json"
_CHECKSUM = ".crc32"

warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")


class Damaged(InputError):
    """The checkpoint's files are not the ones that were written."""


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = (path / MANIFEST).read_text(encoding="utf-8")
            self.manifest: dict[str, Any] = json.loads(text)
            version, checksum = self.manifest["format"], self.manifest.pop("crc32", None)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} has no readable {MANIFEST} ({error})") from None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has format {version}, and this Jumar reads up to {FORMAT}. Upgrade Jumar.")
        if checksum != _text_checksum(self.manifest):
            raise Damaged(f"{path / MANIFEST} has changed since it was written")

    def verify(self, peers: Peers | None = None) -> None:
        """Reads every file against its checksum, each rank a share of them."""
        peers = peers or Alone()
        share = list(self.manifest["files"].items())[peers.rank :: peers.size]
        own = [name for name, crc in share if not (self.path / name).is_file() or _checksum(self.path / name) != crc]
        if bad := [name for names in peers.gather(own) for name in names]:
            raise Damaged(f"{self.path / bad[0]} is missing or has changed since it was written")

    def keys(self) -> list[str]:
        return list(self._reader.read_metadata().state_dict_metadata)

    def fill(self, state: State) -> None:
        """Reads this rank's part of each tensor, whatever layout wrote it."""
        dcp.load(state, storage_reader=self._reader, no_dist=True)

    def tensor(self, key: str) -> Tensor:
        stored: Any = self._reader.read_metadata().state_dict_metadata[key]
        self.fill(state := {key: torch.empty(stored.size, dtype=stored.properties.dtype)})
        return state[key]

    @cached_property
    def _reader(self) -> "_Reader":
        return _Reader(self.path / "tensors")


class Writer(dcp.FileSystemWriter):
    """Each rank writes its tensors and their checksums; once all have, the first seals the folder."""

    def __init__(self, folder: Path, manifest: dict[str, Any], on_sealed: Callable[[], None]) -> None:
        super().__init__(folder / "tensors", per_thread_copy_ahead=0)
        self.folder, self.manifest, self.on_sealed = folder, manifest, on_sealed

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in written.wait()}:
            file = self.folder / "tensors" / name
            file.with_name(name + _CHECKSUM).write_text(str(_checksum(file)))
        return written

    def finish(self, metadata: Metadata, results: Any) -> None:
        super().finish(metadata, results)
        files = {}
        for file in sorted(path for path in self.folder.rglob("*") if path.is_file() and path.suffix != _CHECKSUM):
            note = file.with_name(file.name + _CHECKSUM)
            files[file.relative_to(self.folder).as_posix()] = (
                int(note.read_text()) if note.exists() else _checksum(file)
            )
            note.unlink(missing_ok=True)
            flush_to_disk(file)
        manifest = json.loads(json.dumps({"format": FORMAT, **self.manifest, "files": files}))
        (self.folder / MANIFEST).write_text(json.dumps(manifest | {"crc32": _text_checksum(manifest)}, indent=1))
        flush_to_disk(self.folder / MANIFEST)
        self.on_sealed()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    @cached_property
    def _metadata(self) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """torch stores a checkpoint's index as a pickle. This one can make the index's own classes and nothing else."""

    ALLOWED = {
        "torch.distributed.checkpoint.metadata": {
            "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "TensorStorageMetadata",
            "BytesStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING",
        },
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size", "float32", "bfloat16", "int64"},
        "pathlib": {"PosixPath"},
        "pathlib._local": {"PosixPath"},
    }  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        if name not in self.ALLOWED.get(module, ()):
            raise InputError(f"The checkpoint's index asks for {module}.{name}, which no checkpoint needs.")
        return super().find_class(module, name)


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def _text_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
