"""The one way in which a command gets its recipe."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from jumar.recipe.recipe import Recipe

# Other systems' overrides look like options, and must reach `read_recipe` among the arguments.
CONTEXT = {"ignore_unknown_options": True}

RecipeArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE [KEY=VALUE]...",
        help="A YAML recipe, or a ROLL or VeOmni config; then recipe keys by dotted path, with YAML values.",
        show_default=False,
    ),
]


def read_recipe(arguments: list[str]) -> "Recipe":
    """Writes to standard error only."""
    from jumar.recipe.load import load_recipe

    return load_recipe(Path(arguments[0]), arguments[1:])
