"""A station calls one of these. Each imports only what its engine needs."""

import math
from functools import cache
from typing import Any

from jumar.recipe.recipe import Recipe
from jumar.rollout.stations.station import Hosted


def vllm(options: dict[str, Any], kind: str) -> Hosted:
    from jumar.rollout.stations.vllm_engine import Vllm

    @cache
    def tokenizer() -> Any:  # only stop strings need it
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(options["model"], trust_remote_code=options["trust_remote_code"])

    return Vllm(options, kind, lambda tokens: tokenizer().decode(tokens))


def built_in(recipe: Recipe, kind: str) -> Hosted:
    from jumar.devices.pick import pick_device
    from jumar.models.assets import Assets
    from jumar.models.blueprint import Blueprint
    from jumar.models.fused import choose_kernels
    from jumar.models.hub import locate
    from jumar.rollout.engine.limits import limits_for
    from jumar.rollout.stations.built_in import BuiltIn

    device, folder = pick_device(kind), locate(recipe.model)
    assets, dtype = Assets.load(folder, recipe.model), device.dtype(recipe.model.dtype)
    if recipe.train.deterministic:
        device.be_deterministic()
    choose_kernels(assets.config, device, dtype, recipe.kernels)
    blueprint = Blueprint(folder, assets.config, recipe.model, role="reference")
    spare = device.memory() - dtype.itemsize * sum(map(math.prod, blueprint.shapes.values()))
    limits = limits_for(recipe, assets.config, device, spare)
    return BuiltIn(blueprint.build(), device, dtype, limits, assets.tokenizer.decode)
