"""What `import jumar` offers, and the commands share with it."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

from jumar.devices.versions import require_libraries
from jumar.launch.job import device_environment
from jumar.launch.launch import launch_training
from jumar.models.hub import locate
from jumar.recipe.evaluation import EvalRecipe
from jumar.recipe.load import overridden, parse_override, read_fields, validate, with_output
from jumar.recipe.recipe import Recipe
from jumar.runs.inputs import PythonInputs
from jumar.runs.log import show_log
from jumar.runs.report.secrets import remember_secrets
from jumar.runs.resume import check_no_stand_in
from jumar.runs.stored_defaults import with_stored_defaults
from jumar.trainer.preflight import check_inputs, check_trainable, needs_tokenizer
from jumar.usercode import forget_loaded

GivenRecipe = str | os.PathLike[str] | Mapping[str, Any]
Override = str | Mapping[str, Any]  # KEY=VALUE, or values by their dotted keys


def train(recipe: GivenRecipe, *overrides: Override) -> Path:
    """Does what `jumar train` does, from a recipe's file or its fields, and returns the run folder."""
    with _called(_fields(recipe), overrides, Recipe) as loaded:
        run(loaded, may_fork=False)  # the caller may have computed, and a fork keeps its threads' locks but not them
    return Path(loaded.output).expanduser()


def evaluate(
    recipe: GivenRecipe, *overrides: Override, against: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Does what `jumar eval` does, and returns what its `--json` prints."""
    fields = _fields(recipe)
    with _called(fields, overrides, EvalRecipe) as loaded:
        return score(loaded, fields, os.fspath(against) if against else None, may_fork=False)


def _fields(recipe: GivenRecipe) -> dict[str, Any]:
    return dict(recipe) if isinstance(recipe, Mapping) else with_output(read_fields(Path(recipe)), Path(recipe))


@contextmanager
def _called(fields: dict[str, Any], overrides: Iterable[Override], kind: type[Recipe]) -> Iterator[Recipe]:
    """Reads what a Python caller gives, and afterwards leaves the process fit for its next call."""
    show_log()
    for override in overrides:
        fields = overridden(fields, override.items() if isinstance(override, Mapping) else [parse_override(override)])
    output = fields.get("output")
    output = output if isinstance(output, str | os.PathLike) else Recipe.model_fields["output"].default
    try:
        loaded = validate(PythonInputs(Path(output)).plain(fields), kind)
        remember_secrets(loaded)
        yield loaded
    finally:
        forget_loaded()
        gc.collect()  # the models are in cycles, and would keep their device's memory


def score(recipe: Recipe, written: dict[str, Any], against: str | None, may_fork: bool = True) -> dict[str, Any]:
    """`written` are the recipe's fields before any override. Only the first node's result is not empty."""
    from jumar.diagnose.evaluation.command import EvalRequest, run_eval

    assert isinstance(recipe, EvalRecipe)
    own_model = model.get("path") if isinstance(model := written.get("model"), dict) else None
    request = EvalRequest(recipe, against, os.fspath(own_model) if isinstance(own_model, str | os.PathLike) else None)
    return run_eval(request, lambda job: cast(EvalRecipe, prepare(job, trains=False)), may_fork)


def run(recipe: Recipe, may_fork: bool = True) -> None:
    """`may_fork` says that the process is the command's own."""
    with _importing() if may_fork and "torch" not in sys.modules else nullcontext():
        recipe = prepare(recipe)

        from jumar.diagnose.plan.announcement import announce  # it loads torch, so after the device's variables

        work = announce(recipe)
    launch_training(recipe, work, may_fork)


@contextmanager
def _importing() -> Iterator[None]:
    """The libraries' objects last for ever. Searching them for garbage, now and at exit, would take seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def prepare(recipe: Recipe, trains: bool = True) -> Recipe:
    """What comes before any launch, and needs no weights. Returns the recipe with all its defaults."""
    device_environment(recipe)  # first, since a hub's client may load torch
    require_libraries()
    check_no_stand_in(recipe)
    if trains:
        check_trainable(recipe)
    check_inputs(recipe)
    return settled(recipe)


def settled(recipe: Recipe) -> Recipe:
    """With the defaults that depend on the model, and those that the run in `output` began with."""
    if "max_length" not in recipe.data.model_fields_set and not recipe.spec.is_video and needs_tokenizer(recipe):
        from jumar.models.context_length import with_context_length
        from jumar.models.metadata import load_config

        models = [recipe.model_of(role) for role in ("policy", *recipe.scorers) if role != "reference"]
        recipe = with_context_length(recipe, (load_config(locate(model, weights=False), model) for model in models))
    return with_stored_defaults(recipe)
