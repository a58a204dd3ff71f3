from jumar.cli.train import Overrides, RecipePath
from jumar.errors import InputError


def rollout(path: RecipePath, overrides: Overrides = None) -> None:
    """Sample and score, with no trainer: the held-out set, then train.steps batches."""
    from jumar.diagnose.versions import require_libraries
    from jumar.jobs.preflight import check_inputs
    from jumar.launch.launch import device_environment
    from jumar.recipe.load import load_recipe

    recipe = load_recipe(path, overrides or ())
    if not recipe.is_rl:
        raise InputError(f"task: {recipe.task} samples nothing. `jumar rollout` runs rlvr and agentic recipes.")
    require_libraries()
    check_inputs(recipe)
    device_environment(recipe)

    from jumar.jobs.rollout import roll_out

    roll_out(recipe)
