"""Which role runs on which devices. Imports no torch, so that a bad placement is refused before anything loads."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from jumar.errors import InputError
from jumar.recipe.recipe import Recipe

Engine = Literal["torch", "vllm"]


@dataclass(frozen=True)
class Placement:
    trainer: tuple[int, ...] = (0,)  # each rank's device
    engines: tuple[tuple[int, ...], ...] = ()  # each one's devices; none where the ranks sample themselves
    engine: Engine = "torch"
    per_node: int = 1

    def shares(self, engine: int) -> bool:
        """Whether it takes turns with the trainer."""
        return not set(self.engines[engine]).isdisjoint(self.trainer)

    def feeder(self, device: int) -> int:
        """The rank that sends weights to a sampler's device: its own, or else one in turn, of its node if any."""
        if device in self.trainer:
            return self.trainer.index(device)
        near = [rank for rank, own in enumerate(self.trainer) if self.node(own) == self.node(device)]
        ranks = near or range(len(self.trainer))
        return ranks[device % len(ranks)]

    def node(self, device: int) -> int:
        return device // self.per_node

    def local(self, device: int) -> int:
        return device % self.per_node

    def table(self) -> list[str]:
        rows = [f"trainer: devices {_spans(self.trainer)}, {len(self.trainer)} rank(s)"]
        if self.engines:
            devices = _spans(tuple(device for engine in self.engines for device in engine))
            turns = "taking turns with" if any(map(self.shares, range(len(self.engines)))) else "apart from"
            engines = f"{len(self.engines)} {self.engine} engine(s) of {len(self.engines[0])} device(s)"
            rows.append(f"sampler: devices {devices}, {engines}, {turns} the trainer")
        return rows


def place_roles(recipe: Recipe, kind: str, engine: Engine, nodes: int, total: int) -> Placement:
    """`total` is the job's devices, spread evenly over its nodes. On a CPU an id only names a process."""
    options, rollout = recipe.placement, recipe.rollout
    if options.sampler and not recipe.is_rl:
        raise InputError(f"placement.sampler is set, but task: {recipe.task} samples nothing.")
    if recipe.is_rl and engine == "torch" and rollout.tensor_parallel > 1:
        raise InputError("rollout.tensor_parallel needs rollout.engine: vllm. The built-in sampler uses one device.")
    trainer, sampler = options.trainer, options.sampler
    if kind == "cpu" and recipe.parallel.devices == "auto":
        total = max(total, max(trainer or [len(sampler or ())]) + 1, max(sampler or [0]) + 1)
    for role, ids in (("trainer", trainer), ("sampler", sampler)):
        if ids and max(ids) >= total:
            raise InputError(
                f"placement.{role} names device {max(ids)}, but the job has {total}, from 0 (parallel.devices)."
            )
        if ids and (repeated := Counter(ids).most_common(1)[0])[1] > 1:
            raise InputError(f"placement.{role} names device {repeated[0]} twice.")
    if not (trainer := trainer or sorted(set(range(total)) - set(sampler or ()))):
        raise InputError("placement.sampler takes every device. To share them, leave it unset; else name fewer.")
    if kind == "cpu" and not sampler and recipe.is_rl and rollout.max_staleness:
        sampler, total = list(range(total, total + rollout.tensor_parallel)), total + rollout.tensor_parallel
    width = -(-total // nodes)
    trainer, sampler = sorted(trainer), sorted(sampler or trainer)
    if recipe.is_rl and rollout.max_staleness and (both := sorted(set(trainer) & set(sampler))):
        raise InputError(
            f"rollout.max_staleness lets sampling overlap training, but both are on device {both[0]}, where they "
            "take turns. Give placement.sampler devices of its own."
        )
    if not recipe.is_rl or (engine == "torch" and sampler == trainer):
        return Placement(tuple(trainer), (), engine, width)
    return Placement(tuple(trainer), _engines(sampler, rollout.tensor_parallel, width), engine, width)


def place_samplers(recipe: Recipe, kind: str, count: int) -> Placement:
    """vLLM on one machine with `count` devices, where there is no trainer and device 0 sends the weights."""
    size, devices = recipe.rollout.tensor_parallel, recipe.parallel.devices
    ids = sorted(set(recipe.placement.sampler or range(max(count, size) if devices == "auto" else devices)))
    if kind != "cpu" and ids[-1] >= count:
        raise InputError(
            f"`jumar rollout` runs on this machine's {count} device(s), and the recipe wants device {ids[-1]}. "
            "Change placement.sampler, parallel.devices or rollout.tensor_parallel."
        )
    return Placement((0,), _engines(ids, size, ids[-1] + 1), "vllm", ids[-1] + 1)


def _engines(devices: list[int], size: int, per_node: int) -> tuple[tuple[int, ...], ...]:
    engines = []
    for node, members in groupby(devices, lambda device: device // per_node):
        if len(own := tuple(members)) % size:
            raise InputError(
                f"rollout.tensor_parallel is {size}, which does not divide the sampler's {len(own)} device(s) on node "
                f"{node} (placement.sampler). An engine stays on one node."
            )
        engines += [own[start : start + size] for start in range(0, len(own), size)]
    return tuple(engines)


def _spans(ids: tuple[int, ...]) -> str:
    runs = ([id for _, id in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
