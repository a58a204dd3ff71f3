from typing import Annotated, Literal

from pydantic import Field, SecretStr

from jumar.recipe.section import Count, Section

Temperature = Annotated[float, Field(ge=0)]
TopP = Annotated[float, Field(gt=0, le=1)]


class EvalSampling(Section):
    samples: Count = 1
    """Per row or level. Above 1, pass@k is reported too."""
    temperature: Temperature = 0.0
    """0 is greedy."""
    top_k: Count | None = None
    top_p: TopP = 1.0
    max_new_tokens: Count | None = None
    """Unset, as in training."""
    levels: Annotated[int, Field(ge=0)] = 64
    """For `task: agentic`: the fixed, held-out levels of each environment."""


class EndpointOptions(Section):
    url: Annotated[str, Field(pattern=r"^https?://")]
    """The base of an OpenAI-style API, such as http://localhost:8000/v1."""
    model: str
    api_key: Annotated[SecretStr, Field(strict=False)] | None = None
    """Unset, OPENAI_API_KEY."""
    concurrency: Count = 32
    timeout: Annotated[float, Field(gt=0)] = 600.0
    """Seconds for one reply."""


class RolloutOptions(Section):
    engine: Literal["auto", "torch", "endpoint", "random"] = "auto"
    """`auto` is `torch`, the built-in sampler. `endpoint` and `random` serve `jumar rollout` only."""
    endpoint: EndpointOptions | None = None
    group_size: Count = 8
    max_new_tokens: Count = 1024
    """Per turn."""
    temperature: Temperature = 1.0
    top_k: Count | None = None
    top_p: TopP = 1.0
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a turn. The token that completes one is kept."""
    stop_tokens: list[Annotated[int, Field(ge=0)]] = []
    """Ids that end a turn, besides the model's own."""
    max_staleness: Literal[0] = 0
    """Steps by which sampling may run ahead of training."""
    dump: bool = True
    """Writes every sample to `rollouts/`."""
    eval: EvalSampling = EvalSampling()
