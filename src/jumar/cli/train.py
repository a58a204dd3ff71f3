from jumar.cli.recipes import CONTEXT as CONTEXT
from jumar.cli.recipes import RecipeArguments, read_recipe


def train(arguments: RecipeArguments) -> None:
    """Train a model. Run again, it resumes."""
    from jumar.diagnose.versions import require_libraries
    from jumar.jobs.preflight import check_inputs, check_trainable
    from jumar.launch.launch import launch_training

    recipe = read_recipe(arguments)
    require_libraries()
    check_trainable(recipe)
    check_inputs(recipe)
    launch_training(recipe)
