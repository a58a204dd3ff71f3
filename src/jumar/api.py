"""What `import jumar` offers, and the commands share with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jumar.diagnose.versions import require_libraries
from jumar.jobs.preflight import check_inputs, check_trainable
from jumar.launch.launch import launch_training
from jumar.recipe.load import load_recipe, validate
from jumar.recipe.recipe import Recipe
from jumar.runs.log import show_log


def train(recipe: str | os.PathLike[str] | Mapping[str, Any], *overrides: str) -> Path:
    """Does what `jumar train` does, from a recipe's file or its fields, and returns the run folder."""
    show_log()
    loaded = validate(dict(recipe)) if isinstance(recipe, Mapping) else load_recipe(Path(recipe), overrides)
    run(loaded)
    return Path(loaded.output).expanduser()


def run(recipe: Recipe) -> None:
    require_libraries()
    check_trainable(recipe)
    check_inputs(recipe)
    launch_training(recipe)
