"""Starts a job's ranks. Imports torch only after the device's variables are set."""

import os
import sys

from jumar.devices import ascend_env
from jumar.launch.place import find_place
from jumar.parallel.layout import check_layout
from jumar.recipe.recipe import Recipe


def device_environment(recipe: Recipe) -> dict[str, str]:
    """Sets the variables that the device's libraries read when they load, and returns those in force."""
    if recipe.device == "npu" or (recipe.device == "auto" and ascend_env.present()):
        return ascend_env.prepare("trainer", os.environ, recipe.train.deterministic)
    return {}


def launch_training(recipe: Recipe) -> None:
    environment = device_environment(recipe)

    from jumar.devices.pick import device_kind

    kind = device_kind(recipe.device)
    place = find_place(recipe.parallel, None if kind.kind == "cpu" else kind.count(), os.environ)
    check_layout(recipe.parallel, place.size)

    from jumar.jobs.train import train
    from jumar.launch.rank import open_device
    from jumar.launch.supervisor import supervise
    from jumar.parallel.mesh import build_mesh
    from jumar.types import Alone

    if place.size == 1 and not recipe.launch.restarts:
        train(recipe, build_mesh(open_device(recipe, place.first_device), Alone(), recipe.parallel), environment)
    else:
        # A fork saves each rank the imports, but an accelerator's driver does not survive one.
        supervise(recipe, place, environment, "fork" if kind.kind == "cpu" and sys.platform == "linux" else "spawn")
