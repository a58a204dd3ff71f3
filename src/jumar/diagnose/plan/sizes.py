"""A model's sizes, from its config.json. transformers would import torch to read them."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from jumar.errors import InputError
from jumar.models.wan.config import WanConfig
from jumar.models.wan.folders import read_json
from jumar.recipe.recipe import Recipe

Size = Annotated[int, Field(ge=1, le=1 << 24)]
MOST_LAYERS = 1024

# What each family's class assumes of a file that is silent, where that is not the default below.
_HYBRID = {"head_dim": 256, "full_attention_interval": 4}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "intermediate_size": 6144},
    "qwen3_vl": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_vl_moe": {"num_key_value_heads": 16, "intermediate_size": 5632},
    "qwen3_5": _HYBRID | {"num_key_value_heads": 4},
    "qwen3_5_moe": _HYBRID | {"num_key_value_heads": 2, "intermediate_size": 1, "shared_expert_intermediate_size": 512},
}


class Tower(BaseModel):
    depth: Annotated[Size, Field(le=MOST_LAYERS)] = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    out_hidden_size: Size = 3584
    in_channels: Size = 3
    patch_size: Size = 16
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: Annotated[list[int], Field(max_length=MOST_LAYERS)] = [8, 16, 24]


class Sizes(BaseModel):
    """Under transformers' names, so that the memory model reads either."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[Size, Field(le=MOST_LAYERS)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    vision_config: Tower | None = None

    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    layer_types: list[str] | None = None
    full_attention_interval: Size = 1
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    def model_post_init(self, _: Any) -> None:
        if len(self.layer_types or ()) != self.num_hidden_layers:
            full = (number % self.full_attention_interval == 0 for number in range(1, self.num_hidden_layers + 1))
            self.layer_types = ["full_attention" if is_full else "linear_attention" for is_full in full]
        if self.model_type.endswith("moe") and min(self.num_experts_per_tok, self.moe_intermediate_size) < 1:
            raise ValueError("a mixture needs num_experts_per_tok and moe_intermediate_size")
        if self.model_type.endswith("moe") and self.num_experts < 1:
            raise ValueError("a mixture needs num_experts")
        if "linear_attention" in (self.layer_types or ()) and self.linear_num_key_heads < 1:
            raise ValueError("a Gated DeltaNet needs linear_num_key_heads")

    def get_text_config(self) -> Self:
        return self


Config = Sizes | WanConfig


def read_config(folder: Path, recipe: Recipe, overrides: dict[str, Any]) -> Config:
    if recipe.task != "diffusion":
        return _read_sizes(folder / "config.json", overrides)
    config = WanConfig.load(folder / "transformer" if (folder / "transformer").is_dir() else folder, overrides)
    if not 1 <= config.num_layers <= MOST_LAYERS or min(config.width, config.ffn_dim) < 1:
        raise InputError(f"{folder} holds a model whose sizes are out of range.")
    return config


def _read_sizes(path: Path, overrides: dict[str, Any]) -> Sizes:
    outer = read_json(path)
    if not isinstance(family := outer.get("model_type"), str) or family not in DEFAULTS:
        raise InputError(f"{path} is of a '{family}' model. Jumar trains: {', '.join(DEFAULTS)}.")
    if outer.get("quantization_config"):
        raise InputError(f"{path} is of a quantised model, which Jumar does not train.")
    sees = family.startswith(("qwen3_vl", "qwen3_5"))
    fields = DEFAULTS[family] | _spelt_alike(_block(outer, "text_config") if sees else outer)
    changes = _spelt_alike(overrides | _block(overrides, "text_config"))
    if "num_hidden_layers" in changes:
        fields.pop("layer_types", None)
    fields |= changes | {
        "model_type": family,
        "tie_word_embeddings": (outer | overrides).get("tie_word_embeddings") or False,
        "vision_config": _block(outer, "vision_config") | _block(overrides, "vision_config") if sees else None,
    }
    fields["num_key_value_heads"] = fields.get("num_key_value_heads") or fields.get("num_attention_heads")
    try:
        return Sizes.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {' '.join(map(str, (*fault['loc'], fault['msg'].lower())))}.") from None


def _block(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return fields[key] if isinstance(fields.get(key), dict) else {}


def _spelt_alike(fields: dict[str, Any]) -> dict[str, Any]:
    return {"num_experts" if key == "num_local_experts" else key: value for key, value in fields.items()}
