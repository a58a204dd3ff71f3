import json
from typing import Annotated

import typer

from jumar.cli.recipes import RecipeArguments


def convert(
    arguments: RecipeArguments,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole recipe and the notes as JSON.")] = False,
) -> None:
    """Print a ROLL or VeOmni config as a recipe."""
    from jumar.compat.convert import convert
    from jumar.compat.printing import as_text
    from jumar.recipe.load import public_fields

    conversion = convert(arguments)
    if as_json:
        print(json.dumps({"recipe": public_fields(conversion.recipe), "notes": conversion.all_notes()}, indent=2))
    else:
        print(as_text(conversion), end="")
