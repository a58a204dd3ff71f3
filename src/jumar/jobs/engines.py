"""From a recipe to a station's engine. The builders are sent to the station, and run there."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jumar.jobs.site import engines_folder
from jumar.jobs.task import Context
from jumar.parallel.placement import Placement
from jumar.recipe.recipe import Recipe
from jumar.rollout.stations import builders
from jumar.rollout.stations.station import Hosted


def renormalises(recipe: Recipe, placement: Placement) -> bool:
    """vLLM gives log-probabilities before the temperature, or else after top-k and top-p too."""
    return placement.engine == "vllm" and _truncates(recipe) and recipe.rollout.temperature != 1


def engine_builder(context: Context) -> Callable[[bool], Callable[[], Hosted]]:
    """Its argument says whether the engine will sleep."""
    recipe, device = context.recipe, context.mesh.device
    if context.site.placement.engine == "torch":
        return lambda sleeps: partial(builders.built_in, recipe, device.kind)
    dtype = str(device.dtype(recipe.model.dtype)).removeprefix("torch.")
    (folder := engines_folder(recipe) / "model").mkdir(parents=True, exist_ok=True)
    context.assets.save(folder, dtype)  # with the recipe's changes to config.json
    return lambda sleeps: partial(builders.vllm, vllm_options(recipe, folder, dtype, sleeps), device.kind)


def vllm_options(recipe: Recipe, folder: Path, dtype: str, sleeps: bool) -> dict[str, Any]:
    rollout = recipe.rollout
    return {
        "gpu_memory_utilization": 0.8 if sleeps else 0.9,
        "enable_prefix_caching": True,
        **rollout.vllm,
        "model": str(folder),
        "trust_remote_code": recipe.model.trust_remote_code,
        "dtype": dtype,
        "max_model_len": recipe.data.max_length,
        "tensor_parallel_size": rollout.tensor_parallel,
        "enable_sleep_mode": sleeps,
        "logprobs_mode": "raw_logprobs" if _truncates(recipe) and rollout.temperature == 1 else "processed_logprobs",
    }


def _truncates(recipe: Recipe) -> bool:
    return bool(recipe.rollout.top_k) or recipe.rollout.top_p < 1
