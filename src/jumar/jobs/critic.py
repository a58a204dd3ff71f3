"""The part in `jumar train` of a rank that holds only the critic."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jumar.errors import Diverged
from jumar.jobs.learners import build_learner, plan_model
from jumar.jobs.parts import language_context
from jumar.jobs.task import RunContext
from jumar.learner.checkpoints import Checkpoints
from jumar.parallel.mesh import Mesh
from jumar.recipe.recipe import Recipe
from jumar.runs.folder import RunFolder
from jumar.runs.log import SharedLog
from jumar.runs.pulse import Pulse


def serve_critic(recipe: Recipe, mesh: Mesh, pulse: Pulse) -> None:
    """Carries out the trainer's orders. It is the trainer that heeds a stop signal, and it orders a save first."""
    bridge = mesh.bridge
    assert bridge
    pulse.stop.aloud, shared_log = False, SharedLog(bridge.peers)
    with pulse.stop, pulse.patient(), shared_log.installed(), ExitStack() as cleanup:
        critic = _Critic(RunContext(recipe, mesh, RunFolder(Path(recipe.output).expanduser()), pulse, cleanup))
        name = ""
        while name != "end":
            name, arguments = bridge.order()
            try:
                result = getattr(critic, name)(*arguments)
            except Diverged as error:  # the trainer raises it, after the warnings that explain it
                result = error
            warnings = dict.fromkeys(text for texts in mesh.peers.gather(shared_log.take()) for text in texts)
            bridge.reply(result, list(warnings))


class _Critic:
    """Its public methods are the orders."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._checkpoints = Checkpoints(run.folder.checkpoints, run.mesh, run.recipe.train.keep_checkpoints)
        run.cleanup.callback(self._checkpoints.wait)  # a failure must not cost the save that is under way

    def load(self, steps: int | None) -> None:
        context, _ = language_context(self._run)
        self._learner = build_learner(context.recipe, context.mesh, {"critic": plan_model(context, "critic")}, steps)
        self._learner.trainees["critic"].backend.model.register_forward_hook(context.pulse.count_pass)

    def restore(self, fill: Callable[[Any], None]) -> None:
        self._learner.restore(fill)

    def score(self, *arguments: Any) -> Any:
        with self._run.pulse.watched():
            return self._learner.score(*arguments)

    def update(self, *arguments: Any) -> Any:
        with self._run.pulse.watched():
            return self._learner.update(*arguments)

    def save(self, step: int) -> None:
        self._checkpoints.add_to(step, self._learner.state())

    def end(self) -> None:
        self._checkpoints.wait()
