"""The sizes in the config.json of each model that a shipped recipe names."""

import json

_QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
_8B = _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_key_value_heads": 8}
_30B = _QWEN3 | {
    "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip
_HYBRID = {
    "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "full_attention_interval": 4,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
_9B = _HYBRID | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32, "num_key_value_heads": 4}
_35B = _HYBRID | {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip
_WAN = {"_class_name": "WanTransformer3DModel"}


def _seeing(family, text):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": text["hidden_size"]}
    return {"model_type": family, "text_config": text, "vision_config": tower}


CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    },
    "Qwen/Qwen2.5-0.5B-Instruct": {
        "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864,
        "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-8B": {"model_type": "qwen3"} | _8B,
    "Qwen/Qwen3-30B-A3B": {"model_type": "qwen3_moe"} | _30B,
    "Qwen/Qwen3-VL-8B-Instruct": _seeing("qwen3_vl", _8B),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": _seeing("qwen3_vl_moe", _30B),
    "Qwen/Qwen3.5-9B": _seeing("qwen3_5", _9B),
    "Qwen/Qwen3.5-35B-A3B": _seeing("qwen3_5_moe", _35B),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _WAN | {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _WAN | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
}  # fmt: skip


def save_config(folder, fields):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
