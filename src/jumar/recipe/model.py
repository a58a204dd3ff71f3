from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jumar.recipe.section import Count, Section

ALL_LINEAR = "all-linear"

Wish = Literal["auto", "fused", "reference"]


class LoraOptions(Section):
    rank: Count = 16
    """The adapters' rank."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """The update is scaled by alpha/rank. Default: twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapters' input. Above 0, prefix sharing is off."""
    targets: list[str] | None = None
    """Name patterns of layers to adapt. Default: linear layers except the head. `all-linear` adds the experts."""
    train_whole: list[str] = []
    """Name patterns of modules to train fully, such as `lm_head`."""
    train_tokens: Literal["auto"] | list[Annotated[int, Field(ge=0)]] = "auto"
    """Token ids whose embedding and head rows are trained. `auto` finds a base model's untrained chat tokens."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class ModelOptions(Section):
    path: Annotated[str, Field(min_length=1)]
    """A folder or a hub id."""
    hub: Literal["huggingface", "modelscope"] = "huggingface"
    """Where hub ids are downloaded from."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision. `auto` is float32 on a CPU, bfloat16 elsewhere."""
    master_weights: bool = True
    """False stores weights, gradients and optimiser state in `dtype`. That halves memory, but small updates are
    lost."""
    from_scratch: bool = False
    """Starts from random weights. `path` then needs only config.json and a tokenizer."""
    config_file: Annotated[str, Field(min_length=1)] | None = None
    """With `from_scratch`, a config.json, or its folder or hub id. `path` then gives only the tokenizer."""
    config: dict[str, Any] = {}
    """Overrides of config.json, for the trainer, the sampler and the export."""
    chat_template: str | None = None
    """A Jinja file or text, or `chatml`. Replaces the tokenizer's template."""
    trust_remote_code: bool = False
    """Lets the model's folder run its own Python code."""
    merge_adapter: bool = True
    """Merges any peft adapter in `path` into the weights. False ignores the adapter."""
    lora: LoraOptions | None = None
    """Trains LoRA adapters instead of all weights."""
    freeze: list[str] = []
    """Name patterns of parameters that are not trained."""
    export_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the exported weights. `auto` is the compute precision."""

    _is_reward_model: bool = False  # no key: it follows from the task, or from the reward that names the model

    @property
    def is_reward_model(self) -> bool:
        """Whether its head gives one score for the text so far, in place of the next token's logits."""
        return self._is_reward_model

    def as_reward_model(self) -> "ModelOptions":
        copy = self.model_copy()
        copy._is_reward_model = True
        return copy

    @property
    def is_own_reference(self) -> bool:
        """Whether switching the adapters off gives the model that the run began with."""
        return self.lora is not None and not self.lora.train_whole

    @model_validator(mode="after")
    def _scratch_trains_all(self) -> Self:
        if self.from_scratch and (self.lora or self.freeze):
            raise ValueError("from_scratch can't be used with lora or freeze, because frozen weights would stay random")
        if self.config_file and not self.from_scratch:
            raise ValueError("config_file needs from_scratch. To change a trained model's settings, use model.config")
        return self


class KernelOptions(Section):
    default: Literal["auto", "reference"] = "auto"
    """Applies to unset operators. `auto` uses the fused kernel if it passes a start-up check."""
    attention: Wish | None = None
    """Causal attention."""
    variant_attention: Wish | None = None
    """Attention with a sliding window, a soft cap or sinks."""
    full_attention: Wish | None = None
    """Attention with no mask, as in video models."""
    rms_norm: Wish | None = None
    """The norms of layers, queries and keys."""
    rotary: Wish | None = None
    """Rotary position embeddings."""
    swiglu: Wish | None = None
    """The gated activation of MLPs and experts."""
    gate_up: Wish | None = None
    """An MLP's first two products, written where the fused `swiglu` reads them."""
    matmul: Wish | None = None
    """Products with weights, on an AMD CPU."""
    moe_permute: Wish | None = None
    """Sorting tokens by expert."""
    grouped_matmul: Wish | None = None
    """The experts' matrix products."""
    moe_unpermute: Wish | None = None
    """Summing each token's expert outputs."""
    moe_sum: Wish | None = None
    """Summing the copies of each token, under expert parallelism."""
    delta_rule: Wish | None = None
    """The recurrence of Qwen3.5's Gated DeltaNet layers."""

    def wish(self, operator: str) -> Wish:
        return getattr(self, operator) or self.default
