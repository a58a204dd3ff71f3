from jumar.devices.device import Device
from jumar.models.assets import Assets
from jumar.models.memory import footprint
from jumar.recipe.recipe import Recipe
from jumar.rollout.engine.engine import Limits
from jumar.rollout.engine.sampler import TorchSampler

# Running sequences with their grids' empty seats, and the cache of earlier turns.
_COPIES_OF_A_TOKEN = 5


def built_in_sampler(recipe: Recipe, assets: Assets, device: Device, spare_bytes: int) -> TorchSampler:
    per_token = footprint(assets.config, device.dtype(recipe.model.dtype).itemsize).kv_cache
    cache_tokens = max(spare_bytes // (_COPIES_OF_A_TOKEN * per_token), recipe.data.max_length)
    return TorchSampler(device, Limits(cache_tokens, device.efficient_tokens), assets.tokenizer.decode)
