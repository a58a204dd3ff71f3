"""A model folder's tensors, read a slice at a time."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from jumar.errors import InputError, first_line

Index = tuple[slice, ...]

_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in _weight_paths(folder):
            try:
                shapes = {name: _shape(tensor) for name, tensor in _lazy_tensors(path).items()}
            except Exception as error:
                cause = first_line(error)
                raise InputError(f"{path} is missing, damaged or cut short ({cause}). Fetch it again.") from None
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def read(self, name: str, index: Index = ()) -> Tensor:
        # Opened anew each time, so that the pages read do not stay in this process's memory.
        return _lazy_tensors(self._paths[name], name)[name][index or ...].clone()

    def fingerprint(self) -> str:
        """Tells these weights from another model's or a fine-tune's, by a few rows of some tensors."""
        digest = hashlib.sha256(repr(sorted(self.shapes.items())).encode())
        names = sorted(name for name, shape in self.shapes.items() if shape)
        for name in names[:: len(names) // 256 + 1]:
            digest.update(self.read(name, (slice(0, 2),)).float().numpy().tobytes())
        return digest.hexdigest()[:16]


def _weight_paths(folder: Path) -> list[Path]:
    for name in _NAMES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            try:
                return [folder / file for file in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{index} is damaged: {error!r}") from None
    raise InputError(f"{folder} has no weights: expected model.safetensors or model.safetensors.index.json.")


def _lazy_tensors(path: Path, only: str | None = None) -> dict[str, Any]:
    if path.suffix == ".bin":
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    file = safe_open(path, framework="pt")
    return {name: file.get_slice(name) for name in ([only] if only else file.keys())}


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())
