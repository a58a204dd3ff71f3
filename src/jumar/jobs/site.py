"""Which engines a job has, and where. Imports no torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from jumar.errors import InputError, missing_extra
from jumar.models.hub import locate
from jumar.parallel.placement import Engine, Placement
from jumar.recipe.recipe import Recipe
from jumar.rollout.stations.keeper import Desk, Posting

_VLLM_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Site:
    placement: Placement = Placement()  # noqa: RUF009
    desk: Desk | None = None  # set where the launcher keeps the stations; else the first rank does, on its machine


def choose_engine(recipe: Recipe, kind: str) -> Engine:
    asked = recipe.rollout.engine
    if not recipe.is_rl or not (asked == "vllm" or (asked == "auto" and kind != "cpu")):
        return "torch"
    fault = None
    if not find_spec("vllm"):
        fault = missing_extra("vLLM", "vllm")
    elif kind == "npu" and not find_spec("vllm_ascend"):
        fault = InputError("vLLM needs vllm-ascend on an NPU. `jumar docker build` makes an image with both.")
    elif (family := _family(recipe)) and family not in _VLLM_FAMILIES:
        fault = InputError(f"rollout.engine: vllm serves {', '.join(_VLLM_FAMILIES)}, not {family}. Set it to torch.")
    if fault and asked == "vllm":
        raise fault
    return "torch" if fault else "vllm"


def engines_folder(recipe: Recipe) -> Path:
    return Path(recipe.output).expanduser().absolute() / "engines"


def postings(recipe: Recipe, placement: Placement, kind: str) -> list[Posting]:
    folder, deterministic = engines_folder(recipe), recipe.train.deterministic
    return [
        Posting(engine, kind, tuple(map(placement.local, devices)), deterministic, folder / f"engine-{engine}.log")
        for engine, devices in enumerate(placement.engines)
    ]


def _family(recipe: Recipe) -> str | None:
    with suppress(OSError, ValueError, AttributeError):  # loading the model says what is wrong with the file
        return json.loads((locate(recipe.model, weights=False) / "config.json").read_bytes()).get("model_type")
    return None
