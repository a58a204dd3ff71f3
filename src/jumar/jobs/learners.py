"""Loads the models that an objective reads, and divides the device's memory."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from jumar.errors import InputError
from jumar.jobs.task import Context, RunContext
from jumar.learner.backends.backend import Backend
from jumar.learner.backends.choice import backend_class
from jumar.learner.budget import plan_budget
from jumar.learner.critic_apart import WithCriticApart
from jumar.learner.holding import Holding, activation_room, holding, judge_bytes, local_judges, sampler_room
from jumar.learner.learner import Learner
from jumar.learner.optimizer import parameter_groups
from jumar.learner.trainee import Trainee
from jumar.models.assets import Assets, check_context, load_config
from jumar.models.blueprint import Blueprint
from jumar.models.hub import locate
from jumar.models.memory import Parameters
from jumar.models.plan import Plan, Role
from jumar.parallel.layout import check_layout
from jumar.parallel.mesh import Mesh
from jumar.recipe.recipe import Recipe

log = logging.getLogger(__name__)


def plan_models(context: Context, roles: frozenset[Role]) -> dict[Role, Blueprint]:
    """Checks every model against its files and the recipe, without reading its weights."""
    recipe = context.recipe
    plans: dict[Role, Blueprint] = {"policy": plan_model(context, "policy")}
    if "reference" in roles and not recipe.model.lora:  # with adapters, the policy without them is the reference
        plans["reference"] = plan_model(context, "reference")
    if "critic" in roles:
        plans["critic"] = plan_model(context, "critic")
    check_plan(recipe, plans["policy"])
    return plans


def check_plan(recipe: Recipe, policy: Plan[Any]) -> None:
    if recipe.train.offload_activations and recipe.train.recompute is False:
        raise InputError("train.offload_activations moves activation checkpoints, so train.recompute can't be false.")
    if recipe.train.balance_loss and not any(".experts." in name for name in policy.shapes):
        raise InputError(f"train.balance_loss is for a mixture of experts, and {recipe.model.path} has none.")
    trained = {name: p for name, p in policy.build().stock_parameters().items() if p.requires_grad}
    parameter_groups(trained, recipe.optimizer)


def build_learner(
    recipe: Recipe, mesh: Mesh, plans: Mapping[Role, Plan[Any]], steps: int | None, taken: int = 0
) -> Learner:
    """`taken` is the bytes of this device that something else holds."""
    options = recipe.train
    if options.share_prefixes and recipe.model.lora and recipe.model.lora.dropout and recipe.task != "diffusion":
        log.warning("Dropout gives each sample its own activations, so no prefix is shared.")
        options = options.model_copy(update={"share_prefixes": False})
    bridge = mesh.bridge if "policy" in plans else None
    if bridge:
        bridge.ask("load", steps)
    backends = {role: _backend(recipe, mesh, plan) for role, plan in plans.items() if not (bridge and role == "critic")}
    held = taken + sum(_holding(backend).on_device for backend in backends.values())
    spare = min(mesh.peers.gather(activation_room(mesh.device.kind, mesh.device.memory(), held)))
    trainees = {}
    for role, backend in backends.items():
        backend.model.offload = options.offload_activations
        budget = plan_budget(options, plans[role].config, mesh.device, backend.dtype.itemsize, spare)
        trainees[role] = Trainee(backend, mesh, budget, options.balance_loss if role == "policy" else 0.0)
    if bridge:
        bridge.answer()
        return WithCriticApart(trainees, recipe.optimizer, steps, recipe.seed, bridge)
    return Learner(trainees, recipe.optimizer, steps, recipe.seed)


def taken_by_judges(context: RunContext) -> int:
    """A judge with no devices of its own is on the first rank's."""
    recipe, device, taken = context.recipe, context.mesh.device, 0
    for options in local_judges(recipe) if context.is_first and not context.site.placement.judges else ():
        judge = Blueprint(folder := locate(options), load_config(folder, options), options, role="reference")
        weights = Parameters.of(judge.shapes, ()).count * device.dtype(recipe.model.dtype).itemsize
        taken += judge_bytes(weights, device.memory())
    return taken


def spare_bytes(mesh: Mesh, backends: list[Backend]) -> int:
    """What the built-in sampler has left, beside the models and its own copy of the policy."""
    holdings = {backend.blueprint.role: _holding(backend) for backend in backends}
    return sampler_room(mesh.device.memory(), holdings.values(), holdings["policy"])


def _holding(backend: Backend) -> Holding:
    parameters = Parameters.of(backend.blueprint.shapes, backend.masters)
    sizes = backend.mesh.peers.size, backend.dtype.itemsize, backend.master_dtype.itemsize
    return holding(parameters, backend.mesh.options, *sizes)


@contextmanager
def temporary_reference(context: Context, learner: Learner) -> Iterator[None]:
    if not context.recipe.model.lora:
        backend = _backend(context.recipe, context.mesh, plan_model(context, "reference"))
        learner.trainees["reference"] = Trainee(backend, context.mesh, learner.trainees["policy"].budget)
    try:
        yield
    finally:
        learner.trainees.pop("reference", None)


def plan_model(context: Context, role: Role) -> Blueprint:
    recipe, config = context.recipe, context.assets.config
    options, critic = recipe.model, recipe.algorithm.critic
    if role == "critic" and critic and critic.path:
        options = options.model_copy(update={"path": critic.path, "config": {}, "freeze": []})
        own = Assets.load(locate(options), options)
        if own.tokenizer.get_vocab() != context.chat.tokenizer.get_vocab():
            raise InputError("algorithm.critic.path has another tokenizer than model.path, whose tokens it must read.")
        config = own.config
    check_layout(recipe.parallel, context.mesh.peers.size, config)
    check_context(config, options.path, recipe.data.max_length)
    return Blueprint(locate(options), config, options, recipe.seed, role)


def _backend(recipe: Recipe, mesh: Mesh, plan: Plan[Any]) -> Backend:
    options, critic = recipe.optimizer, recipe.algorithm.critic
    if plan.role == "critic" and critic:
        options = options.model_copy(update={"lr": options.lr if critic.lr is None else critic.lr, "group_lr": {}})
    dtype: torch.dtype = mesh.device.dtype(recipe.model.dtype)
    return backend_class(mesh, plan.role)(plan, mesh, dtype, options)
