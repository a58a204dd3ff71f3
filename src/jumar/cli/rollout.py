from jumar.cli.recipes import CONTEXT as CONTEXT
from jumar.cli.recipes import RecipeArguments, read_recipe
from jumar.errors import InputError


def rollout(arguments: RecipeArguments) -> None:
    """Sample and score, with no trainer: the held-out set, then train.steps batches."""
    from jumar.diagnose.versions import require_libraries
    from jumar.jobs.preflight import check_inputs
    from jumar.launch.launch import device_environment

    recipe = read_recipe(arguments)
    if not recipe.is_rl:
        raise InputError(f"task: {recipe.task} samples nothing. `jumar rollout` runs rlvr and agentic recipes.")
    require_libraries()
    check_inputs(recipe)
    device_environment(recipe)

    from jumar.jobs.rollout import roll_out

    roll_out(recipe)
