from jumar.devices.device import Device
from jumar.models.assets import Assets
from jumar.recipe.recipe import Recipe
from jumar.rollout.engine.limits import limits_for
from jumar.rollout.engine.sampler import TorchSampler


def built_in_sampler(recipe: Recipe, assets: Assets, device: Device, spare_bytes: int) -> TorchSampler:
    return TorchSampler(device, limits_for(recipe, assets.config, device, spare_bytes), assets.tokenizer.decode)
