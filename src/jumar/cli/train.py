from jumar.cli.recipes import RecipeArguments, read_job
from jumar.cli.rollout import sample


def train(arguments: RecipeArguments) -> None:
    """Train a model. Run again, it resumes."""
    job = read_job(arguments)

    from jumar.api import run

    (run if job.trains else sample)(job.recipe)
