"""The table of model families. Other code reads a family's row, and never tests its name. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    network: str = "jumar.models.decoder:Decoder"  # "module:Class", the wrapper that runs it on a prefix tree
    critic: str = "jumar.models.decoder:Critic"  # the same with a value head
    auto_class: str = "AutoModelForCausalLM"  # of transformers
    # How the hub stores a layer's experts: a tensor for each, or all in one, which may be [experts, inputs, outputs].
    stored_experts: Literal["separate", "stacked", "stacked_transposed"] = "separate"
    stored_prefixes: tuple[tuple[str, str], ...] = ()  # of weights' names: the model's, and the hub's in its place
    has_vision: bool = False
    joins_frames: bool = False  # a clip is one run of tokens, and its times are in the positions, not in the text
    boxes_in_pixels: bool = False  # of the resized picture, not in thousandths of its sides
    qk_norm: bool = False  # its attention normalises queries and keys, which takes activation memory
    llama_blocks: bool = False  # its dense blocks are Llama's, but for biases and `qk_norm`
    assumed_config: tuple[tuple[str, Any], ...] = ()  # what transformers assumes of it, and vLLM must be told
    engines: tuple[str, ...] = ("torch", "vllm")  # that `rollout.engine: auto` may choose
    tested: bool = True  # whether the tests compare it with its stock model; if not, each run does so first

    def stored_name(self, name: str) -> str:
        return next((hub + name.removeprefix(own) for own, hub in self.stored_prefixes if name.startswith(own)), name)

    def model_name(self, stored: str) -> str:
        """Files and adapters may have either form."""
        if stored.startswith(tuple(own for own, _ in self.stored_prefixes)):
            return stored
        renamed = (own + stored.removeprefix(hub) for own, hub in self.stored_prefixes if stored.startswith(hub))
        return next(renamed, stored)


_LLAMA = Family(llama_blocks=True)
_QWEN3 = replace(_LLAMA, qk_norm=True)
_DELTA_NET = Family(
    "jumar.models.families.qwen3_5:HybridDecoder",
    "jumar.models.families.qwen3_5:HybridCritic",
    qk_norm=True,
    engines=("torch",),
)
_QWEN3_VL = Family(
    "jumar.models.families.qwen3_vl:VisionDecoder",
    "jumar.models.families.qwen3_vl:VisionCritic",
    "AutoModelForImageTextToText",
    has_vision=True,
    qk_norm=True,
)
_QWEN2_VL = Family(
    "jumar.models.families.qwen2_vl:Qwen2VisionDecoder",
    "jumar.models.families.qwen2_vl:Qwen2VisionCritic",
    "AutoModelForImageTextToText",
    stored_prefixes=(("model.language_model.", "model."), ("model.visual.", "visual.")),
    has_vision=True,
    joins_frames=True,
)

# Of every type that has no row.
GENERIC = Family(engines=("torch",), tested=False)

# By `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(_QWEN2_VL, boxes_in_pixels=True),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, stored_experts="stacked_transposed", assumed_config=(("norm_topk_prob", True),)),
    "qwen3_5": _QWEN3_VL,
    "qwen3_5_moe": replace(_QWEN3_VL, stored_experts="stacked"),
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
}


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, GENERIC)


def text_config(config: Any) -> Any:
    """The sizes of a decoder's text model, or of a video transformer. Where layers differ, the first layer's."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def setting(config: Any, *names: str) -> Any:
    """A text model's setting that families name differently: the first that is set, or None."""
    text = text_config(config)
    value = next((value for name in names if (value := getattr(text, name, None))), None)
    return max(value) if isinstance(value, list) else value  # one for each layer


def expert_count(config: Any) -> int:
    """The routed experts of one layer; 0 for a dense model."""
    return setting(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts") or 0


def experts_per_token(config: Any) -> int:
    names = "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"
    return (setting(config, *names) or 1) if expert_count(config) else 0


def inner_size(config: Any) -> int:
    """The width inside a feed-forward layer or, in a mixture, inside one expert."""
    of_experts = ("moe_intermediate_size", "expert_ffn_hidden_size") if expert_count(config) else ()
    return setting(config, *of_experts, "intermediate_size", "n_inner", "ffn_dim") or 4 * setting(config, "hidden_size")


def tower_width(vision: Any) -> int:
    """Qwen2-VL's `hidden_size` is that of its tower's output."""
    return getattr(vision, "embed_dim", vision.hidden_size)


def window_side(vision: Any) -> int:
    """Tokens on the side of a window of the tower's attention; 0 if it has none."""
    return getattr(vision, "window_size", 0) // (vision.patch_size * vision.spatial_merge_size)


def key_heads(config: Any) -> int:
    return setting(config, "num_key_value_heads", "num_attention_heads")
