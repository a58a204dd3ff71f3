"""The short form of the plan, which a run prints first."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import ceil

from jumar.diagnose.plan.job import PlannedJob
from jumar.diagnose.plan.plan import accelerators, describe, hardware_here
from jumar.diagnose.plan.text import size, step_line
from jumar.inference.choice import choose_engine
from jumar.launch.job import Work
from jumar.launch.node_info import NodeInfo, find_place
from jumar.learner.planned_models import count_models
from jumar.learner.step_size import count_step
from jumar.recipe.recipe import Recipe

log = logging.getLogger(__name__)


def announce(recipe: Recipe) -> Work | None:
    """Once a job, from its first node. It leaves every fault for the run itself to name.

    One CPU process needs what its rows need, which is often far below what `data.max_length` allows. So its figure
    waits for the data, and the result is the training that gives it.
    """
    with _never_failing():
        # On a Ray cluster that the job joins, this machine says nothing of the devices.
        joins = recipe.launch.ray is not False and os.environ.get("RAY_ADDRESS") and "LOCAL_RANK" not in os.environ
        kind = hardware_here(recipe).kind
        place = (
            NodeInfo()
            if joins
            else find_place(recipe.parallel, None if kind == "cpu" else accelerators(kind), os.environ)
        )
        if place.node == 0:
            log.info("%s", step_line({"task": recipe.task, "step": vars(count_step(recipe))}))
            if not joins and kind == "cpu" and place.size == 1 and not recipe.placement.critic:
                from jumar.trainer.train import train

                return partial(train, on_data=partial(_say_memory, recipe, place))
            if not joins:
                _say_memory(recipe, place)
    return None


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("The run could not be planned.", exc_info=True)


def _say_memory(recipe: Recipe, place: NodeInfo, longest_unit: int | None = None) -> None:
    with _never_failing():
        is_known = bool(longest_unit) and recipe.spec.rows not in ("document", "clip")  # these have the planned size
        if longest_unit and is_known:
            data = recipe.data.model_copy(update={"max_length": ceil(longest_unit / recipe.spec.samples_per_unit)})
            recipe = recipe.model_copy(update={"data": data})
        job = _job(recipe, place)
        plan = describe(job)
        memory, trained = plan["memory"], plan["parameters"]["policy"]["trained"]
        if job.hardware.kind != "cpu":
            least = max(phase["least"] for phase in memory["device"].values())
            need = f"{size(least)} a device and {size(memory['host'])} a host"
        elif is_known or recipe.spec.is_video:
            need = f"about {size(memory['host'])} of memory"
        else:
            need = f"up to {size(memory['host'])} of memory for samples of {recipe.planned_length:,} tokens"
        advice = "" if plan["fits"] else " The job may not fit: `jumar plan` shows the closest layout that fits."
        log.info(
            "Training %s parameters needs %s, and %s a checkpoint.%s",
            f"{trained:,}",
            need,
            size(memory["checkpoint"]),
            advice,
        )


def _job(recipe: Recipe, place: NodeInfo) -> PlannedJob:
    machines = max(place.size // place.ranks_on_host, 1)
    hardware = replace(hardware_here(recipe), per_machine=ceil(place.size / machines))
    models, engine = count_models(recipe), choose_engine(recipe, hardware.kind)
    return PlannedJob.placed(recipe, hardware, models, engine, place.size)
