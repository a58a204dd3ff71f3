"""Loads the models that an objective reads, and divides the device's memory."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from jumar.errors import InputError
from jumar.jobs.task import Context
from jumar.learner.backends.backend import Backend
from jumar.learner.backends.replicated import Replicated
from jumar.learner.budget import plan_budget
from jumar.learner.learner import Learner
from jumar.learner.optimizer import parameter_groups
from jumar.learner.trainee import Trainee
from jumar.models.assets import Assets, context_limit
from jumar.models.blueprint import Blueprint, Role
from jumar.models.hub import locate
from jumar.parallel.mesh import Mesh
from jumar.recipe.recipe import Recipe

log = logging.getLogger(__name__)


def plan_models(context: Context, roles: frozenset[Role]) -> dict[Role, Blueprint]:
    """Checks every model against its files and the recipe, without reading its weights."""
    recipe = context.recipe
    plans: dict[Role, Blueprint] = {"policy": _blueprint(context, "policy")}
    if "reference" in roles and not recipe.model.lora:  # with adapters, the policy without them is the reference
        plans["reference"] = _blueprint(context, "reference")
    if "critic" in roles:
        plans["critic"] = _blueprint(context, "critic")
    trained = {name: p for name, p in plans["policy"].build().stock_parameters().items() if p.requires_grad}
    parameter_groups(dict(trained), recipe.optimizer)
    return plans


def build_learner(recipe: Recipe, mesh: Mesh, plans: dict[Role, Blueprint], steps: int | None) -> Learner:
    options = recipe.train
    if options.share_prefixes and recipe.model.lora and recipe.model.lora.dropout:
        log.warning("Dropout gives each sample its own activations, so no prefix is shared.")
        options = options.model_copy(update={"share_prefixes": False})
    backends = {role: _backend(recipe, mesh, plan) for role, plan in plans.items()}
    spare = min(mesh.peers.gather(spare_bytes(mesh, list(backends.values()))))
    element = mesh.device.dtype(recipe.model.dtype).itemsize
    trainees = {
        role: Trainee(backend, mesh, plan_budget(options, backend.model.config, mesh.device, element, spare))
        for role, backend in backends.items()
    }
    return Learner(trainees, recipe.optimizer, steps, recipe.seed)


def spare_bytes(mesh: Mesh, backends: list[Backend]) -> int:
    return max(mesh.device.memory() - sum(backend.resident_bytes() for backend in backends), 0)


@contextmanager
def temporary_reference(context: Context, learner: Learner) -> Iterator[None]:
    if not context.recipe.model.lora:
        backend = _backend(context.recipe, context.mesh, _blueprint(context, "reference"))
        learner.trainees["reference"] = Trainee(backend, context.mesh, learner.trainees["policy"].budget)
    try:
        yield
    finally:
        learner.trainees.pop("reference", None)


def _blueprint(context: Context, role: Role) -> Blueprint:
    recipe, config = context.recipe, context.assets.config
    options, critic = recipe.model, recipe.algorithm.critic
    if role == "critic" and critic and critic.path:
        options = options.model_copy(update={"path": critic.path, "config": {}, "freeze": []})
        own = Assets.load(locate(options), options)
        if own.tokenizer.get_vocab() != context.chat.tokenizer.get_vocab():
            raise InputError("algorithm.critic.path has another tokenizer than model.path, whose tokens it must read.")
        config = own.config
    if (context_limit(config) or math.inf) < recipe.data.max_length:
        raise InputError(
            f"{options.path} attends within a sliding window of {context_limit(config)} tokens, which Jumar does not "
            "apply. Keep data.max_length within it, or set model.config.sliding_window=null."
        )
    return Blueprint(locate(options), config, options, recipe.seed, role)


def _backend(recipe: Recipe, mesh: Mesh, plan: Blueprint) -> Backend:
    options, critic = recipe.optimizer, recipe.algorithm.critic
    if plan.role == "critic" and critic:
        options = options.model_copy(update={"lr": options.lr if critic.lr is None else critic.lr, "group_lr": {}})
    dtype: torch.dtype = mesh.device.dtype(recipe.model.dtype)
    return Replicated(plan, mesh, dtype, options)
