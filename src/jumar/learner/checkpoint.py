"""One checkpoint: tensors in torch's distributed format, the model's assets, and a manifest."""

import json
import os
import pickle
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from jumar.errors import InputError
from jumar.learner.backends.backend import State
from jumar.parallel.peers import GlooPeers
from jumar.types import Alone, Peers

FORMAT = 1
MANIFEST = "manifest.json"
_INDEX = "tensors/.metadata"

warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
warnings.filterwarnings("ignore", message="TypedStorage is deprecated", module="torch.distributed.checkpoint")  # 2.10


class Damaged(InputError):
    """The checkpoint's files are not the ones that were written."""


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = (path / MANIFEST).read_text(encoding="utf-8")
            self.manifest: dict[str, Any] = json.loads(text)
            version, checksum = self.manifest["format"], self.manifest.pop("crc32", None)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} has no readable {MANIFEST} ({error})") from None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has format {version}, and this Jumar reads up to {FORMAT}. Upgrade Jumar.")
        if checksum != _text_checksum(self.manifest):
            raise Damaged(f"{path / MANIFEST} has changed since it was written")
        if outside := [name for name in self.manifest["files"] if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise InputError(f"{path / MANIFEST} lists {outside[0]}, which is outside the checkpoint.")

    def verify(self, peers: Peers | None = None) -> None:
        """Reads every file against its checksum, each rank a share of them."""
        peers = peers or Alone()
        share = list(self.manifest["files"].items())[peers.rank :: peers.size]
        own = [name for name, crc in share if not (self.path / name).is_file() or _checksum(self.path / name) != crc]
        if bad := [name for names in peers.gather(own) for name in names]:
            raise Damaged(f"{self.path / bad[0]} is missing or has changed since it was written")

    def keys(self) -> list[str]:
        return list(self._reader.index.state_dict_metadata)

    def fill(self, state: State) -> None:
        """Reads this rank's part of each tensor, whatever layout wrote it."""
        with _unwrapped():
            dcp.load(state, storage_reader=self._reader, no_dist=True)

    def tensor(self, key: str) -> Tensor:
        stored: Any = self._reader.index.state_dict_metadata[key]
        self.fill(state := {key: torch.empty(stored.size, dtype=stored.properties.dtype)})
        return state[key]

    @cached_property
    def _reader(self) -> "_Reader":
        return _Reader(self.path, _read_index(self.path, self.manifest["files"]))


def write_checkpoint(folder: Path, state: State, manifest: dict[str, Any], peers: GlooPeers | Alone) -> None:
    """A collective. Each rank writes its tensors and takes their checksums; the first then seals the folder."""
    writer = _Writer(folder / "tensors", per_thread_copy_ahead=0)
    group = peers.group if isinstance(peers, GlooPeers) else None
    with _unwrapped():
        dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)
    own: dict[str, int] | OSError
    try:
        files = list(folder.glob(f"tensors/__{peers.rank}_*"))
        if peers.rank == 0:
            files += [folder / _INDEX, *(path for path in folder.glob("assets/**/*") if path.is_file())]
        own = {file.relative_to(folder).as_posix(): _checksum(file) for file in sorted(files)}
        for file in files:
            flush_to_disk(file)
    except OSError as error:
        own = error
    checksums: dict[str, int] = {}
    for share in peers.gather(own):
        if isinstance(share, OSError):
            raise share
        checksums |= share
    peers.from_first(lambda: _seal(folder, {"format": FORMAT, **manifest, "files": checksums}))


def _seal(folder: Path, manifest: dict[str, Any]) -> None:
    _read_index(folder, manifest["files"])  # a checkpoint that could not be read again must not replace one that can
    manifest = json.loads(json.dumps(manifest))
    (folder / MANIFEST).write_text(json.dumps(manifest | {"crc32": _text_checksum(manifest)}, indent=1))
    for path in (folder / MANIFEST, folder / "tensors", folder / "assets", folder):
        flush_to_disk(path)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _unwrapped() -> Iterator[None]:
    """torch wraps each rank's error in one that is no Exception, and so would pass every handler."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch hides a failed write behind an assertion of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: Metadata) -> None:
        super().__init__(folder / "tensors")
        self.index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


def _read_index(folder: Path, checked: Collection[str]) -> Metadata:
    try:
        with (folder / _INDEX).open("rb") as file:
            index = MetadataUnpickler(file).load()
        # torch would unpickle an entry that is not a tensor.
        only_tensors = all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values())
        files = {f"tensors/{place.relative_path}" for place in index.storage_data.values()}
    except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, FileNotFoundError) as error:
        raise InputError(f"{folder / _INDEX} is not a checkpoint's index: {error}.") from None
    if not only_tensors or not files <= set(checked):
        raise InputError(f"{folder / _INDEX} lists something other than the tensors in the checkpoint's own files.")
    return index


class MetadataUnpickler(pickle.Unpickler):
    """torch stores a checkpoint's index as a pickle. This one can make the index's own classes and nothing else."""

    ALLOWED = {
        "torch.distributed.checkpoint.metadata": {
            "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "TensorStorageMetadata",
            "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING",
        },
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size", "float32", "bfloat16", "int64"},
        "pathlib": {"PosixPath"},
        "pathlib._local": {"PosixPath"},
    }  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        if name not in self.ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def _text_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
