"""The name and shape of every parameter that the libraries' classes would build."""

from collections.abc import Iterator

from jumar.diagnose.plan.sizes import Config, Sizes, Tower
from jumar.errors import InputError
from jumar.models.memory import Shapes, head_size
from jumar.models.patterns import select
from jumar.models.wan.config import WanConfig
from jumar.recipe.model import LoraOptions, ModelOptions

Entries = Iterator[tuple[str, tuple[int, ...]]]
_HEAD = "lm_head.weight"
_NOT_ADAPTED = ("lm_head", "embed_tokens", "pos_embed", "mlp.gate")  # matrices, but of no linear layer; and the head


def parameters(config: Config, options: ModelOptions, role: str = "policy") -> tuple[Shapes, set[str]]:
    """Their shapes, and the names of those that are trained."""
    shapes = dict(_wan(config) if isinstance(config, WanConfig) else _decoder(config, role))
    if role == "reference":
        return shapes, set()
    trained = set(shapes)
    if lora := options.lora:
        adapters = dict(_adapters(shapes, lora, ["blocks"] if isinstance(config, WanConfig) else None))
        shapes, trained = shapes | adapters, set(adapters)
    trained -= select(shapes, options.freeze, "model.freeze")
    if role == "critic":
        trained.add(_HEAD)
    if not trained:
        raise InputError("model.freeze leaves nothing to train.")
    return shapes, trained


def _adapters(shapes: Shapes, options: LoraOptions, default: list[str] | None) -> Entries:
    matrices = [name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 2]
    linear = [name for name in matrices if not name.endswith(_NOT_ADAPTED)]
    patterns = options.targets or default
    for name in select(linear, patterns, "model.lora.targets") if patterns else linear:
        outputs, inputs = shapes[f"{name}.weight"]
        yield f"{name}.lora_A.default.weight", (options.rank, inputs)
        yield f"{name}.lora_B.default.weight", (outputs, options.rank)


def _layer(name: str, outputs: int, *inputs: int, bias: bool = False) -> Entries:
    """A linear layer, a convolution or, with no inputs, a norm."""
    yield f"{name}.weight", (outputs, *inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _decoder(sizes: Sizes, role: str) -> Entries:
    hidden, body = sizes.hidden_size, "model.language_model" if sizes.vision_config else "model"
    if sizes.vision_config:
        yield from _tower("model.visual", sizes.vision_config, deepstack="vl" in sizes.model_type)
    yield from _layer(f"{body}.embed_tokens", sizes.vocab_size, hidden)
    for number, kind in enumerate(sizes.layer_types or ()):
        at = f"{body}.layers.{number}"
        yield from _delta_net(at, sizes) if kind == "linear_attention" else _attention(at, sizes)
        sparse = number not in (sizes.mlp_only_layers or ()) and (number + 1) % sizes.decoder_sparse_step == 0
        if sizes.num_experts and (sparse or sizes.shared_expert_intermediate_size):
            yield from _experts(f"{at}.mlp", sizes)
        else:
            yield from _mlp(
                f"{at}.mlp", hidden, sizes.intermediate_size, sizes.mlp_bias and sizes.model_type == "llama"
            )
        yield from _layer(f"{at}.input_layernorm", hidden)
        yield from _layer(f"{at}.post_attention_layernorm", hidden)
    yield from _layer(f"{body}.norm", hidden)
    if role == "critic" or not sizes.tie_word_embeddings:
        yield _HEAD, (1 if role == "critic" else sizes.vocab_size, hidden)


def _attention(block: str, sizes: Sizes) -> Entries:
    at, family, hidden, size = f"{block}.self_attn", sizes.model_type, sizes.hidden_size, head_size(sizes)
    queries, keys = sizes.num_attention_heads * size, sizes.num_key_value_heads * size
    bias = sizes.attention_bias and family not in ("mistral", "qwen2")
    with_gate = 2 if family.startswith("qwen3_5") else 1
    for name, width in (("q", with_gate * queries), ("k", keys), ("v", keys)):
        yield from _layer(f"{at}.{name}_proj", width, hidden, bias=bias or family == "qwen2")
    yield from _layer(f"{at}.o_proj", hidden, queries, bias=bias)
    if family.startswith("qwen3"):
        yield from _layer(f"{at}.q_norm", size)
        yield from _layer(f"{at}.k_norm", size)


def _delta_net(block: str, sizes: Sizes) -> Entries:
    at, hidden, heads = f"{block}.linear_attn", sizes.hidden_size, sizes.linear_num_value_heads
    values = heads * sizes.linear_value_head_dim
    channels = 2 * sizes.linear_num_key_heads * sizes.linear_key_head_dim + values
    yield from ((f"{at}.{name}", (heads,)) for name in ("dt_bias", "A_log"))
    yield from _layer(f"{at}.conv1d", channels, 1, sizes.linear_conv_kernel_dim)
    yield from _layer(f"{at}.norm", sizes.linear_value_head_dim)
    yield from _layer(f"{at}.out_proj", hidden, values)
    for name, width in (("qkv", channels), ("z", values), ("b", heads), ("a", heads)):
        yield from _layer(f"{at}.in_proj_{name}", width, hidden)


def _mlp(at: str, hidden: int, inner: int, bias: bool = False) -> Entries:
    for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
        yield from _layer(f"{at}.{name}_proj", *shape, bias=bias)


def _experts(at: str, sizes: Sizes) -> Entries:
    count, hidden, inner = sizes.num_experts, sizes.hidden_size, sizes.moe_intermediate_size
    yield f"{at}.experts.gate_up_proj", (count, 2 * inner, hidden)
    yield f"{at}.experts.down_proj", (count, hidden, inner)
    yield from _layer(f"{at}.gate", count, hidden)
    if shared := sizes.shared_expert_intermediate_size:
        yield from _mlp(f"{at}.shared_expert", hidden, shared)
        yield from _layer(f"{at}.shared_expert_gate", 1, hidden)


def _tower(at: str, tower: Tower, deepstack: bool) -> Entries:
    hidden, inner, patch = tower.hidden_size, tower.intermediate_size, tower.patch_size
    merged = hidden * tower.spatial_merge_size**2
    layers: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (hidden, tower.in_channels, tower.temporal_patch_size, patch, patch)
    }
    block = {"norm1": (hidden,), "norm2": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"mlp.linear_fc1": (inner, hidden), "mlp.linear_fc2": (hidden, inner)}
    layers |= {f"blocks.{number}.{name}": shape for number in range(tower.depth) for name, shape in block.items()}
    deeper = (f"deepstack_merger_list.{number}" for number in range(len(tower.deepstack_visual_indexes) * deepstack))
    for merger in ("merger", *deeper):
        layers[f"{merger}.norm"] = (hidden if merger == "merger" else merged,)
        layers |= {f"{merger}.linear_fc1": (merged, merged), f"{merger}.linear_fc2": (tower.out_hidden_size, merged)}
    yield from _layer(f"{at}.pos_embed", tower.num_position_embeddings, hidden)
    for name, shape in layers.items():
        yield from _layer(f"{at}.{name}", *shape, bias=True)


def _wan(config: WanConfig) -> Entries:
    width, square = config.width, (config.width, config.width)
    embedders = {"time_embedder.linear_1": (width, config.freq_dim), "time_embedder.linear_2": square}
    embedders |= {"text_embedder.linear_1": (width, config.text_dim), "text_embedder.linear_2": square}
    layers: dict[str, tuple[int, ...]] = {"time_proj": (6 * width, width), **embedders}
    block: dict[str, tuple[int, ...]] = {
        "ffn.net.0.proj": (config.ffn_dim, width),
        "ffn.net.2": (width, config.ffn_dim),
    }
    block |= {f"{at}.to_{name}": square for at in ("attn1", "attn2") for name in ("q", "k", "v", "out.0")}
    norms = [f"{at}.norm_{name}" for at in ("attn1", "attn2") for name in "qk"]
    if config.cross_attn_norm:
        block["norm2"] = (width,)
    if image := config.image_dim:
        parts = {"norm1": (image,), "ff.net.0.proj": (image, image), "ff.net.2": (width, image), "norm2": (width,)}
        layers |= {f"image_embedder.{name}": shape for name, shape in parts.items()}
        block |= {"attn2.add_k_proj": square, "attn2.add_v_proj": square}
        norms.append("attn2.norm_added_k")
    for name, shape in layers.items():
        yield from _layer(f"condition_embedder.{name}", *shape, bias=True)
    for number in range(config.num_layers):
        yield f"blocks.{number}.scale_shift_table", (1, 6, width)
        yield from ((f"blocks.{number}.{name}.weight", (width,)) for name in norms)
        for name, shape in block.items():
            yield from _layer(f"blocks.{number}.{name}", *shape, bias=True)
    yield from _layer("patch_embedding", width, config.in_channels, *config.patch_size, bias=True)
    yield from _layer("proj_out", 4 * config.out_channels, width, bias=True)
    yield "scale_shift_table", (1, 2, width)
