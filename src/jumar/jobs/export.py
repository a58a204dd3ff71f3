"""From a checkpoint to Hugging Face weights, one tensor at a time."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from jumar.errors import InputError
from jumar.learner.checkpoint import MANIFEST, Checkpoint
from jumar.learner.checkpoints import saved_steps
from jumar.models.assets import Assets
from jumar.models.blueprint import Blueprint
from jumar.models.export import merged_weights, write_adapter, write_model
from jumar.models.hub import locate
from jumar.models.lora import is_adapter
from jumar.recipe.load import validate
from jumar.recipe.model import ModelOptions


def find_checkpoint(path: Path) -> Checkpoint:
    """A checkpoint's folder, or the newest in a run's."""
    if not (path / MANIFEST).exists():
        found = saved_steps(path / "checkpoints") or saved_steps(path)
        if not found:
            raise InputError(f"{path} is neither a checkpoint, such as RUN/checkpoints/step-100, nor a run with one.")
        path = found[-1]
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    return checkpoint


def export(checkpoint: Checkpoint, folder: Path, dtype: str = "auto", adapter: bool = False) -> None:
    manifest, stored = checkpoint.manifest, set(checkpoint.keys())
    options = validate(manifest["recipe"]).model
    assets = Assets.load(checkpoint.path / "assets", ModelOptions(path=options.path))
    names = manifest["parameters"]

    @cache
    def base() -> Blueprint:
        """A checkpoint holds only what was trained. The rest is read from the model that the run began with."""
        remembered = Path(manifest["base_folder"])
        found = Blueprint(remembered if remembered.is_dir() else locate(options), assets.config, options)
        if found.files.fingerprint() != manifest["base_weights"]:
            raise InputError(f"{found.files.folder} no longer has the weights that this run began with.")
        return found

    def read(name: str) -> Tensor:
        return checkpoint.tensor(key) if (key := f"policy/weight/{name}") in stored else base().read(name)

    if not adapter:
        chosen = next(name for name in (dtype, options.export_dtype, manifest["dtype"]) if name != "auto")
        write_model(folder, assets, merged_weights(names, read, options), getattr(torch, chosen))
    elif options.lora:
        write_adapter(folder, assets, {name: read(name) for name in names if is_adapter(name)}, options)
    else:
        raise InputError("This run trained no adapter: its recipe has no model.lora.")
