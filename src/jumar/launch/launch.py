"""Starts a job's ranks. Imports torch only after the device's variables are set."""

import os

from jumar.devices import ascend_env
from jumar.errors import InputError
from jumar.recipe.recipe import Recipe


def device_environment(recipe: Recipe) -> dict[str, str]:
    """Sets the variables that the device's libraries read when they load, and returns those in force."""
    if recipe.device == "npu" or (recipe.device == "auto" and ascend_env.present()):
        return ascend_env.prepare("trainer", os.environ, recipe.train.deterministic)
    return {}


def launch_training(recipe: Recipe) -> None:
    environment = device_environment(recipe)

    from jumar.devices.pick import pick_device
    from jumar.jobs.train import train
    from jumar.parallel.mesh import Mesh

    if recipe.parallel.devices not in ("auto", 1) or recipe.parallel.sequence * recipe.parallel.expert > 1:
        raise InputError("parallel: only one device is supported.")
    device = pick_device(recipe.device)
    if recipe.train.deterministic:
        device.be_deterministic()
    train(recipe, Mesh(device), environment)
