from pathlib import Path
from typing import Annotated

import typer

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys by dotted path, with YAML values.", show_default=False),
]


def train(path: RecipePath, overrides: Overrides = None) -> None:
    """Train a model. Run again, it resumes."""
    from jumar.diagnose.versions import require_libraries
    from jumar.jobs.preflight import check_inputs, check_trainable
    from jumar.launch.launch import launch_training
    from jumar.recipe.load import load_recipe

    recipe = load_recipe(path, overrides or ())
    require_libraries()
    check_trainable(recipe)
    check_inputs(recipe)
    launch_training(recipe)
