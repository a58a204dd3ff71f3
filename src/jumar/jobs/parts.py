"""A job's task and the plans of its models, checked before any weights are read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jumar.data.chat import ChatFormat
from jumar.jobs.learners import plan_models
from jumar.jobs.reinforcement import Reinforcement
from jumar.jobs.supervised import Supervised
from jumar.jobs.task import Context, RunContext, Task
from jumar.models.assets import Assets
from jumar.models.export import Saved
from jumar.models.fused import choose_kernels
from jumar.models.hub import locate
from jumar.models.plan import Plan, Role


class Parts(NamedTuple):
    task: Task
    plans: Mapping[Role, Plan[Any]]
    assets: Saved
    kernels: dict[str, str]


def build_parts(run: RunContext) -> Parts:
    return _video_parts(run) if run.recipe.task == "diffusion" else _language_parts(run)


def language_context(run: RunContext) -> tuple[Context, dict[str, str]]:
    """Also chooses this process's kernels, and returns their names."""
    recipe, mesh = run.recipe, run.mesh
    assets = Assets.load(locate(recipe.model), recipe.model)
    chat = ChatFormat.of(assets, recipe.data)
    assets.stop_also_at(chat.stop_tokens)
    kernels = choose_kernels(assets.config, mesh.device, mesh.device.dtype(recipe.model.dtype), recipe.kernels)
    return Context(**vars(run), assets=assets, chat=chat), kernels


def _language_parts(run: RunContext) -> Parts:
    context, kernels = language_context(run)
    task = Reinforcement(context) if run.recipe.is_rl else Supervised(context)
    return Parts(task, plan_models(context, task.objective.roles), context.assets, kernels)


def _video_parts(run: RunContext) -> Parts:
    from jumar.jobs.diffusion import Diffusion, plan_wan  # other tasks need not wait for diffusers
    from jumar.models.wan import config, transformer

    plan, device = plan_wan(run), run.mesh.device
    kernels = transformer.choose_kernels(plan.config, device, device.dtype(run.recipe.model.dtype), run.recipe.kernels)
    return Parts(Diffusion(run, plan.config), {"policy": plan}, config.WanAssets(plan.config), kernels)
