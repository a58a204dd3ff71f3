"""A station calls one of these. Each imports only what its engine needs."""

import math
from functools import cache
from typing import Any

from jumar.models.hub import locate
from jumar.recipe.model import ModelOptions
from jumar.recipe.recipe import Recipe
from jumar.rollout.stations.station import Hosted


def vllm(options: dict[str, Any], kind: str, resident: ModelOptions | None = None) -> Hosted:
    """A `resident` model is read from its files. Any other waits for a trainer's weights."""
    from jumar.rollout.stations.vllm_engine import Vllm

    @cache
    def tokenizer() -> Any:  # only stop strings need it
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(options["model"], trust_remote_code=options["trust_remote_code"])

    if resident:
        options = options | {"model": str(locate(resident))}  # on this node
    return Vllm(options, kind, lambda tokens: tokenizer().decode(tokens), fed=not resident)


def built_in(recipe: Recipe, kind: str, resident: ModelOptions | None = None) -> Hosted:
    from jumar.devices.pick import pick_device
    from jumar.models.assets import Assets
    from jumar.models.blueprint import Blueprint
    from jumar.models.fused import choose_kernels
    from jumar.rollout.engine.limits import limits_for
    from jumar.rollout.stations.built_in import BuiltIn

    options = resident or recipe.model
    device, folder = pick_device(kind), locate(options)
    assets, dtype = Assets.load(folder, options), device.dtype(recipe.model.dtype)
    if recipe.train.deterministic:
        device.be_deterministic()
    choose_kernels(assets.config, device, dtype, recipe.kernels)
    blueprint = Blueprint(folder, assets.config, options, role="reference")
    spare = device.memory() - dtype.itemsize * sum(map(math.prod, blueprint.shapes.values()))
    limits = limits_for(recipe, assets.config, device, spare)
    model = blueprint.load(device.torch, dtype) if resident else blueprint.build()
    return BuiltIn(model, device, dtype, limits, assets.tokenizer.decode)
