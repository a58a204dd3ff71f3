"""A whole job, and the rules that span its blocks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jumar.recipe.algorithm import AlgorithmOptions
from jumar.recipe.data import DataOptions
from jumar.recipe.diffusion import DiffusionOptions
from jumar.recipe.env import EnvMixture
from jumar.recipe.kernels import KernelOptions
from jumar.recipe.launch import LaunchOptions
from jumar.recipe.model import ModelOptions
from jumar.recipe.parallel import ParallelOptions
from jumar.recipe.placement import PlacementOptions
from jumar.recipe.profile import ProfileOptions
from jumar.recipe.reward import GradingOptions, RewardOptions
from jumar.recipe.rollout import RolloutOptions
from jumar.recipe.section import Section
from jumar.recipe.tracking import TrackingOptions
from jumar.recipe.train import DpoOptions, OptimizerOptions, TrainOptions


class Recipe(Section):
    task: Literal["pretrain", "sft", "dpo", "rlvr", "agentic", "diffusion"]
    output: Annotated[str, Field(min_length=1)] = "runs/run"
    """The run folder. Unset, `runs/` and the recipe file's name."""
    seed: Annotated[int, Field(ge=0)] = 0
    device: Literal["auto", "npu", "cuda", "cpu"] = "auto"
    """`auto` is an NPU, else CUDA, else the CPU."""
    objective: Annotated[str, Field(pattern=r"\.py:\w+$")] | None = None
    """`file.py:function`: your own loss, in place of the task's."""
    model: ModelOptions
    data: DataOptions = DataOptions()
    train: TrainOptions = TrainOptions()
    optimizer: OptimizerOptions = OptimizerOptions()
    parallel: ParallelOptions = ParallelOptions()
    placement: PlacementOptions = PlacementOptions()
    launch: LaunchOptions = LaunchOptions()
    kernels: KernelOptions = KernelOptions()
    dpo: DpoOptions = DpoOptions()
    diffusion: DiffusionOptions = DiffusionOptions()
    rollout: RolloutOptions = RolloutOptions()
    algorithm: AlgorithmOptions = AlgorithmOptions()
    reward: RewardOptions = Field(default="math", validate_default=True)
    """A built-in name, `file.py:function`, or a map from domain to these."""
    grading: GradingOptions = GradingOptions()
    env: EnvMixture | None = None
    tracking: TrackingOptions = TrackingOptions()
    profile: ProfileOptions = ProfileOptions()

    @property
    def is_rl(self) -> bool:
        return self.task in ("rlvr", "agentic")

    @model_validator(mode="after")
    def _blocks_agree(self) -> Self:
        if self.task == "agentic" and not self.env:
            raise ValueError("task: agentic needs env")
        if self.task != "agentic" and not self.data.train:
            raise ValueError(f"task: {self.task} needs data.train")
        if self.task == "agentic" and self.train.epochs:
            raise ValueError("task: agentic has no epochs; set train.steps")
        weights = [entry.weight for entry in self.data.entries("train")]
        weights += [domain.weight for domain in self.data.domains.values()]
        if self.task == "agentic" and sum(map(bool, weights)) > 1:
            raise ValueError("task: agentic takes all its questions alike, and can't follow weights in data")
        if self.task == "diffusion" and (self.data.streaming or self.model.chat_template):
            raise ValueError("task: diffusion has no use for data.streaming or model.chat_template")
        if self.task == "diffusion" and (self.objective or self.data.domains):
            raise ValueError("task: diffusion takes neither objective nor data.domains")
        if self.train.batch_tokens and (self.is_rl or self.task == "diffusion"):
            raise ValueError(f"task: {self.task} counts its batch in train.batch_size, not train.batch_tokens")
        if self.optimizer.warmup_ratio and self.data.streaming and not self.train.steps:
            raise ValueError("optimizer.warmup_ratio on streamed data needs train.steps")
        if not self.model.master_weights and self.parallel.backend == "deepspeed":
            raise ValueError("DeepSpeed always holds master weights. For model.master_weights: false, use fsdp2")
        if self.task == "dpo" and self.dpo.loss == "ipo" and self.dpo.label_smoothing:
            raise ValueError("dpo.label_smoothing belongs to the sigmoid loss, not to ipo")
        if self.is_rl and (self.rollout.engine == "endpoint") != (self.rollout.endpoint is not None):
            raise ValueError("rollout.engine: endpoint and the block rollout.endpoint go together")
        if self.is_rl and self.rollout.eval.samples > 1 and self.rollout.eval.temperature == 0:
            raise ValueError("greedy samples are all the same: rollout.eval.samples needs rollout.eval.temperature")
        return self
