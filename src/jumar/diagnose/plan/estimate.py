"""A job's memory at its peak, in bytes, where every sample is as long as it may be."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from jumar.devices.hardware import GIB
from jumar.diagnose.plan.job import PlannedJob
from jumar.families import family_of, text_config
from jumar.learner.budget import Budget
from jumar.learner.cost import CostModel
from jumar.learner.memory_estimate import (
    ModelStateBytes,
    activation_room,
    head_bytes,
    judge_bytes,
    model_state_bytes,
    sampler_room,
    sleeping_engine_bytes,
)
from jumar.learner.planned_models import JUDGE
from jumar.learner.step_size import count_step, longest_unit, units_by_update
from jumar.models.memory import footprint
from jumar.packing.packer import grown_budget
from jumar.packing.vision_inputs import KEPT_TOKENS
from jumar.recipe.tasks import TRAINED_ROLES

_PROCESS = 500 << 20  # Python, torch and the other libraries
_HOLES, _GLOO_COPIES = 0.3, 2
_READERS = 50 << 20  # Arrow, and the token cache's open shards
_TOKEN_BYTES = 5
_PICTURE_TOKEN_BYTES = 2 * 32 * 32 * 3 * 4  # two frames in float32
_EXPORT_SHARD = 2 * GIB
_SAMPLER_TOKENS = 2048  # in one pass of an engine


@dataclass(frozen=True)
class Phase:
    """What one device holds at one time."""

    parts: dict[str, int]
    limit: int
    elastic: int = 0  # of the parts, what is taken only because there is room

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def least(self) -> int:
        return self.total - self.elastic


@dataclass
class Estimate:
    job: PlannedJob
    phases: dict[str, Phase] = field(default_factory=dict)

    def __post_init__(self) -> None:
        job, recipe, hardware = self.job, self.job.recipe, self.job.hardware
        self._ranks_by_node = Counter(map(job.placement.node, job.placement.trainer))
        self.usable = job.usable
        self.states_bytes = {
            role: model_state_bytes(model.parameters, job.layout, job.ranks, job.element, job.master)
            for role, model in job.models.items()
            if not role.startswith(JUDGE)
        }
        self._beside: dict[str, int] = {}  # on the first rank's device
        judges = [role for role in job.models if role.startswith(JUDGE)]
        if judges and job.placement.judges:
            self.phases["judging"] = self._dedicated(judges[0], "judge")
        elif judges:
            weights = (job.models[role].parameters.count * job.element for role in judges)
            self._beside["judge"] = sum(judge_bytes(size, self.usable) for size in weights)
        if "reference" in recipe.cached_scorers and "reference" in self.states_bytes:
            parts = {"weights": self.policy.weights, "optimizer": self.policy.optimizer}
            parts["reference"] = self.states_bytes.pop("reference").on_device
            self.phases["scoring"] = Phase(parts, self.usable)
        for role in job.placement.scorers:
            if self.states_bytes.pop(role, None):
                self.phases["scoring" if role == "reference" else role] = self._dedicated(role, role)
        if job.teacher.head:
            self._beside["teacher_head"] = job.teacher.head
        self._critic: Estimate | None = None
        if job.placement.critics and "critic" in self.states_bytes:
            del self.states_bytes["critic"]
            self._critic = Estimate(job.of_critic())
        self._asleep = sleeping_engine_bytes(hardware.kind) if job.placement.has_colocated else 0
        held = sum(one.on_device for one in self.states_bytes.values()) + sum(self._beside.values())
        self.room = activation_room(hardware.kind, self.usable, held + self._asleep)
        self.phases["training"] = self._training()
        if recipe.is_rl:
            self.phases["sampling"] = self._on_engines() if job.placement.engines else self._in_ranks()
        if self._critic:
            self.phases["critic"] = self._critic.phases["training"]

    @property
    def policy(self) -> ModelStateBytes:
        return self.states_bytes["policy"]

    @property
    def fits(self) -> bool:
        # CPU ranks have no memory but the machine's.
        on_devices = self.job.hardware.kind == "cpu" or all(one.total <= one.limit for one in self.phases.values())
        return on_devices and self.host <= self.job.hardware.host_memory

    @property
    def checkpoint(self) -> int:
        counts = (model.parameters for model in self.job.models.values())
        return self.job.master * sum(3 * count.trained - count.matrices for count in counts)

    @property
    def export(self) -> int:
        element = {"auto": self.job.element, "float32": 4, "bfloat16": 2}[self.job.recipe.model.export_dtype]
        return element * self.job.models["policy"].parameters.count

    @property
    def host(self) -> int:
        """Of the machine with the most ranks. On a CPU, this is everything."""
        if not (critic := self._critic):
            return self._own_host()
        together = self._ranks_by_node.keys() & critic._ranks_by_node.keys()
        return self._own_host() + critic.host if together else max(self._own_host(), critic.host)

    @property
    def data(self) -> int:
        """Of one rank. The token cache is mapped, so its size does not count: the system drops its pages as needed."""
        recipe = self.job.recipe
        if recipe.spec.is_video:
            return 0
        tokens = recipe.train.batch_tokens or sum(units_by_update(recipe)) * longest_unit(recipe)
        pictures = min(tokens, KEPT_TOKENS) if family_of(self.job.models["policy"].config).has_vision else 0
        return _READERS + tokens * _TOKEN_BYTES + pictures * _PICTURE_TOKEN_BYTES

    def _own_host(self) -> int:
        job, states_bytes = self.job, self.states_bytes.values()
        ranks = max(self._ranks_by_node.values())
        engines = sum(job.placement.node(ids[0]) == 0 for ids in job.placement.engines)
        at_rest, saved = sum(one.at_rest for one in states_bytes), sum(one.saved for one in states_bytes)
        always = (ranks + engines) * _PROCESS + ranks * (self.data + sum(one.offloaded for one in states_bytes))
        working = max(self._offloaded_activations(role) for role in self._trained())
        if job.hardware.kind == "cpu":
            elsewhere = ("critic", "sampling") if engines else ("critic",)
            own = [phase.total for name, phase in self.phases.items() if name not in elsewhere]
            working, idle = working + max(own) + self._heap_waste(), at_rest
            always += engines * self.phases["sampling"].total if engines else 0
            if ranks > 1 and job.layout.backend in ("fsdp1", "deepspeed"):  # they save a copy, cut by rows
                working = max(working, at_rest + saved)
        else:
            working, idle = max(working, at_rest * job.placement.has_colocated), 0
            # A checkpoint is written while the next steps run. torch rounds each pinned tensor up to a power of two.
            working += saved * (1 if job.layout.offload else 2)
        return always + max(ranks * working, ranks * idle + min(self.export, ranks * _EXPORT_SHARD))

    @property
    def unshared_tokens(self) -> int:
        """The budget of a micro-batch whose samples share nothing."""
        budget = self.budget()
        return min(budget.micro_tokens, budget.enough_tokens or budget.micro_tokens)

    def budget(self, role: str = "policy") -> Budget:
        job = self.job
        config, parameters, fused = job.models[role]
        cost = CostModel(
            config, parameters, job.element, job.layout, job.cluster, fused[job.hardware.kind], job.recipe.model.lora
        )
        return Budget(job.recipe.train, cost, self.room, job.teacher)

    def pass_tokens(self, role: str = "policy") -> int:
        """On one device, in the largest micro-batch."""
        recipe = self.job.recipe
        sequence, unit = self.job.layout.sequence, longest_unit(recipe)
        units = (recipe.train.batch_tokens or 0) / unit or max(units_by_update(recipe))
        own_units = ceil(units / (self.job.ranks // sequence))
        own = own_units * unit
        if recipe.is_rl and recipe.train.share_prefixes and not (recipe.spec.has_env or recipe.agent):
            reply = min(recipe.rollout.max_new_tokens, unit)  # a group's prompt is computed once
            own = min(own, recipe.train.batch_size * (unit - reply) + own_units * reply)
        # Passes grow to share a group's prompt, and on accelerators to keep up with another rank's long sample.
        if recipe.is_rl or (self.job.ranks > sequence and self.job.hardware.kind != "cpu"):
            budget = self.budget(role)
            room = grown_budget(budget.micro_tokens * sequence, budget.most_tokens * sequence, unit)
        else:
            room = self.unshared_tokens * sequence
        return ceil(max(min(own, room), unit) / sequence)

    def _heap_waste(self) -> int:
        """On a CPU, freed tensors leave holes in the heap, and gloo copies what it sends."""
        parts = self.phases["training"].parts
        return int(_HOLES * parts["activations"]) + _GLOO_COPIES * self.policy.buffers * (self.job.ranks > 1)

    def _trained(self) -> list[str]:
        return [role for role in self.states_bytes if role in TRAINED_ROLES]

    def _training(self) -> Phase:
        policy, (most, least) = self.policy, map(max, zip(*map(self._activations, self._trained()), strict=True))
        parts = {"weights": policy.weights, "gradients": policy.gradients, "optimizer": policy.optimizer}
        parts |= {role: one.on_device for role, one in self.states_bytes.items() if role != "policy"} | self._beside
        logits = self.pass_tokens() * getattr(text_config(self.job.models["policy"].config), "vocab_size", 0)
        logits *= 4 if self.job.recipe.fixed_data_teacher else 1  # a divergence keeps more for each, in smaller chunks
        parts |= {"buffers": policy.buffers + head_bytes(self.job.hardware.kind, logits), "activations": most}
        if self._asleep:
            parts["sleeping_engine"] = self._asleep
        return Phase(parts, self.usable, most - least)

    def _activations(self, role: str) -> tuple[int, int]:
        """The most that a pass takes, and what it could be brought down to by the settings that are `auto`."""
        recipe, budget, tokens = self.job.recipe, self.budget(role), self.pass_tokens(role)
        sizes = {tokens, min(tokens, budget.micro_tokens), int(min(tokens, budget.recompute_above))}
        most = max(budget.pass_bytes(size, budget.plan(size)) for size in sizes if size)
        fewest = (
            ceil(longest_unit(recipe) / self.job.layout.sequence) if recipe.train.micro_tokens == "auto" else tokens
        )
        return most, min(most, budget.pass_bytes(fewest, budget.leanest))

    def _offloaded_activations(self, role: str) -> int:
        per_token = footprint(self.job.models[role].config, self.job.element)
        checkpoints = per_token.recomputed_activations - per_token.offloaded_activations
        return self.job.recipe.train.offload_activations * self.pass_tokens(role) * checkpoints

    def _dedicated(self, role: str, part: str) -> Phase:
        config, parameters, _ = self.job.models[role]
        one_block = self.job.recipe.planned_length * footprint(config, self.job.element).offloaded_activations
        return Phase({part: parameters.count * self.job.element, "activations": one_block}, self.usable)

    def _in_ranks(self) -> Phase:
        parts = {"weights": self.policy.weights + self.policy.whole_copy, "optimizer": self.policy.optimizer}
        parts |= {role: one.at_rest for role, one in self.states_bytes.items() if role != "policy"} | self._beside
        room = sampler_room(self.usable, self.states_bytes.values(), self.policy)
        return self._with_cache(parts, self.usable, room, self.job.ranks)

    def _on_engines(self) -> Phase:
        job, engines = self.job, self.job.placement.engines
        parameters, ranks = job.models["policy"].parameters, job.placement.engine.data_parallel(job.recipe.rollout)
        # Data-parallel ranks divide the experts, and each holds all the rest.
        held = ranks * parameters.count - (ranks - 1) * sum(block.experts for block in parameters.blocks)
        parts = {"weights": held * job.element // len(engines[0])}
        limit = self.usable
        if share := job.placement.engine.memory_share(job.recipe.rollout, job.placement.has_colocated):
            limit = int(share * job.hardware.memory)
        own = self._with_cache(parts, limit, limit, ranks * len(engines))
        beside = self._beside if job.placement.has_colocated else {}  # a judge does not make way
        return Phase(own.parts | beside, min(limit + sum(beside.values()), job.hardware.memory), own.elastic)

    def _with_cache(self, parts: dict[str, int], limit: int, room: int, engines: int) -> Phase:
        """The cache must hold one sample. vLLM's takes all that is left, and the built-in one what it has use for."""
        job, recipe, config = self.job, self.job.recipe, self.job.models["policy"].config
        per_token, longest = footprint(config, job.element), recipe.planned_length
        parts = parts | {"activations": _SAMPLER_TOKENS * per_token.offloaded_activations}
        room = min(room, limit - sum(parts.values()))
        kv = per_token.kv_cache // min(
            recipe.rollout.tensor_parallel, getattr(text_config(config), "num_key_value_heads", 1)
        )
        if not job.placement.engine.memory_share(recipe.rollout, False) or job.hardware.kind == "cpu":
            room = min(room, ceil(count_step(recipe).responses / engines) * longest * kv)
        cache = max(room, longest * kv)
        return Phase(parts | {"kv_cache": cache}, limit, cache - longest * kv)
