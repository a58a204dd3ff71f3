"""A model without its weights: configuration, tokenizer and stop tokens."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from jumar.errors import InputError, did_you_mean
from jumar.recipe.model import ModelOptions

# Each of these is held against the stock model in the tests.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Assets:
    config: Any
    tokenizer: Any
    generation: Any

    @classmethod
    def load(cls, folder: Path, options: ModelOptions) -> "Assets":
        config = load_config(folder, options)
        try:
            if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab*")):
                raise FileNotFoundError("it has no tokenizer files")
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
            has_settings = (folder / "generation_config.json").exists()
            generation = (
                GenerationConfig.from_pretrained(folder) if has_settings else GenerationConfig.from_model_config(config)
            )
        except Exception as error:
            raise InputError(f"Can't load the tokenizer or generation settings in {folder}: {error}") from None
        if len(tokenizer) > config.vocab_size:
            raise InputError(f"{folder}: the tokenizer has {len(tokenizer)} tokens, the model {config.vocab_size}.")
        if options.chat_template:
            tokenizer.chat_template = _template_text(options.chat_template, tokenizer)
        return cls(config, tokenizer, generation)

    @property
    def stop_tokens(self) -> frozenset[int]:
        ids = self.generation.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    def stop_also_at(self, tokens: frozenset[int]) -> None:
        if not tokens <= self.stop_tokens:
            self.generation.eos_token_id = sorted(self.stop_tokens | tokens)

    def save(self, folder: Path, dtype: str) -> None:
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        # Not save_pretrained, which refuses the harmless contradictions that many hub models ship with.
        settings = self.generation.to_diff_dict()
        settings.pop("_from_model_config", None)
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))


def load_config(folder: Path, options: ModelOptions) -> Any:
    try:
        fields = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {folder / 'config.json'}: {error}") from None
    family = fields.pop("model_type", None) if isinstance(fields, dict) else None
    if family not in FAMILIES:
        raise InputError(f"{folder} holds a model of type '{family}'. Jumar trains: {', '.join(FAMILIES)}.")
    try:
        config = AutoConfig.for_model(family, **_overridden(family, fields, options.config))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{folder / 'config.json'}, with model.config, is not valid: {error}") from None
    _refuse_unsupported(config)
    return config


def context_limit(config: Any) -> int | None:
    """The length up to which a model with a sliding window attends to everything."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if kinds is None or "sliding_attention" in kinds else None


def check_context(config: Any, path: str, max_length: int) -> None:
    """A model with a sliding window is a plain one for samples that fit in the window."""
    if (window := context_limit(config)) and window < max_length:
        raise InputError(
            f"{path} attends within a sliding window of {window} tokens, which Jumar does not apply. "
            "Keep data.max_length within it, or set model.config.sliding_window=null."
        )


def _overridden(family: str, fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if not overrides:
        return fields
    # Through the library once, which gathers the older spellings of the rotary settings in one block.
    fields = AutoConfig.for_model(family, **fields).to_dict()
    del fields["model_type"]
    if overrides.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
        fields.pop("layer_types", None)
    for key, value in overrides.items():
        if key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            fields["rope_parameters"] |= {"rope_type" if name == "type" else name: item for name, item in value.items()}
        elif key == "rope_theta":
            fields["rope_parameters"][key] = value
        elif key in fields:
            fields[key] = value
        else:
            raise InputError(f"model.config: a {family} model has no '{key}'. {did_you_mean(key, fields)}")
    return fields


def _refuse_unsupported(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError("This model is quantised. Train its unquantised weights.")
    if getattr(config, "attention_dropout", 0):
        raise InputError("Attention dropout is not supported. Set model.config.attention_dropout=0.")
    if (kind := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise InputError(
            f"'{kind}' rotary scaling depends on the longest sample of a forward pass, so packing would change the "
            "result. Use a fixed kind, such as yarn, in model.config.rope_parameters."
        )


def _template_text(setting: str, tokenizer: Any) -> str:
    if setting == "chatml":
        if "<|im_end|>" not in tokenizer.get_vocab():
            raise InputError("model.chat_template: chatml needs the token <|im_end|>, which this tokenizer lacks.")
        return CHATML
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"model.chat_template is neither Jinja, 'chatml' nor a readable file: {error}") from None
