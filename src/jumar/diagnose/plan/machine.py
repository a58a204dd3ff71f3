"""The machine that this runs on, as far as can be told without torch."""

import os
from pathlib import Path

from jumar.devices import ascend_env
from jumar.devices.hardware import NAMED, Hardware, hardware_named
from jumar.recipe.recipe import Recipe

DEVICE_FOLDER = Path("/dev")


def hardware_here(recipe: Recipe) -> Hardware:
    """An accelerator's size is not known, so it is taken for the usual one of its kind."""
    kind = recipe.device
    if kind == "npu" or (kind == "auto" and ascend_env.present()):
        return NAMED["a3" if len(ascend_env.device_ids(ascend_env.DEVICE_FOLDER)) > 8 else "a2"]
    return NAMED["h100"] if kind == "cuda" or (kind == "auto" and accelerators("cuda")) else hardware_named("cpu")


def accelerators(kind: str) -> int:
    """How many this process would see."""
    if kind == "npu":
        count, shown = len(ascend_env.device_ids(ascend_env.DEVICE_FOLDER)), os.environ.get(ascend_env.VISIBLE)
    else:
        count, shown = len(list(DEVICE_FOLDER.glob("nvidia[0-9]*"))), os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if shown is None else min(count, sum(id.strip() not in ("", "-1") for id in shown.split(",")))
