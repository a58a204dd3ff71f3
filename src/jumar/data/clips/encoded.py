"""Clips that VeOmni has already encoded. Both of its formats are pickles, and are read here without running code."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jumar.data.clips.listing import Pickled
from jumar.data.rows import RowError
from jumar.models.wan.config import WanConfig
from jumar.models.wan.encoders import normalised
from jumar.packing.clips import TEXT_TOKENS

Encoded = tuple[dict[str, Tensor], Tensor]  # the clip's tensors, and its caption's


def read_tensor_file(path: Path, config: WanConfig) -> Encoded:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # an unpickler fails in every way
        raise RowError("it is damaged, or holds something other than tensors") from None
    latents = _latents(_inside(stored, "latents"), config.out_channels)
    video = {"latents": latents}
    if config.takes_image:
        condition, image = _inside(stored, "image_emb", "y"), _inside(stored, "image_emb", "clip_feature")
        video["condition"] = _checked(condition, "y", config.condition_channels, *latents.shape[1:]).float()
        video["image"] = _checked(image, "clip_feature", None, config.image_dim).float()
    return video, _text(_inside(stored, "prompt_emb", "context"), config)


def read_cells(cells: Pickled, config: WanConfig) -> Encoded:
    if config.takes_image:
        raise RowError("encoded rows have no first frame, which an image-to-video model needs")
    mean, _ = _latents(_unpickled(cells.latents), 2 * config.out_channels).chunk(2)  # then the log-variance
    return {"latents": normalised(mean)}, _text(_unpickled(cells.context), config)


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            # torch's own would unpickle its argument with no limits.
            "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
        }
        if (found := allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(name)
        return found


def _unpickled(cell: bytes) -> Any:
    try:
        return _TensorUnpickler(io.BytesIO(cell)).load()
    except Exception:
        raise RowError("a cell is damaged, or holds something other than a tensor") from None


def _inside(stored: Any, *keys: str) -> Any:
    for key in keys:
        if not isinstance(stored, dict) or key not in stored:
            raise RowError(f"it has no {'.'.join(keys)}, which this model needs")
        stored = stored[key]
    return stored


def _latents(value: Any, channels: int) -> Tensor:
    latents = _checked(value, "latents", channels, None, None, None)
    if latents.shape[2] % 2 or latents.shape[3] % 2:
        raise RowError(f"its latents are {latents.shape[3]} x {latents.shape[2]}, and both sides must be even")
    return latents.float()


def _text(value: Any, config: WanConfig) -> Tensor:
    text = _checked(value, "context", None, config.text_dim)
    if len(text) > TEXT_TOKENS:
        raise RowError(f"its context has {len(text)} tokens, and Wan takes {TEXT_TOKENS}")
    return text[: max(text.any(1).nonzero().flatten().tolist(), default=0) + 1]  # the padding is not stored


def _checked(value: Any, name: str, *shape: int | None) -> Tensor:
    """None stands for any size. A leading axis of 1 is dropped."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise RowError(f"its {name} is not a tensor of floats")
    tensor = value[0] if value.ndim == len(shape) + 1 and len(value) == 1 else value
    fits = tensor.ndim == len(shape) and all(want in (None, has) for want, has in zip(shape, tensor.shape, strict=True))
    if not fits or not tensor.numel():
        wanted = ", ".join(str(size or "any") for size in shape)
        raise RowError(f"its {name} has shape {list(value.shape)}, and this model needs [{wanted}]")
    if not tensor.isfinite().all():
        raise RowError(f"its {name} has values that are not finite")
    return tensor.detach()
