from jumar.cli.recipes import CONTEXT as CONTEXT
from jumar.cli.recipes import RecipeArguments, read_recipe


def train(arguments: RecipeArguments) -> None:
    """Train a model. Run again, it resumes."""
    recipe = read_recipe(arguments)

    from jumar.api import run

    run(recipe)
