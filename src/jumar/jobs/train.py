"""One rank's part in `jumar train`."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jumar import loop
from jumar.errors import Interrupted, SaveAndStop
from jumar.jobs.export import export
from jumar.jobs.gauges import Gauges
from jumar.jobs.learners import build_learner, taken_by_judges
from jumar.jobs.parts import Parts, build_parts
from jumar.jobs.recorder import Recorder
from jumar.jobs.reporter import Reporter
from jumar.jobs.saver import Saver
from jumar.jobs.site import Site
from jumar.jobs.task import RunContext
from jumar.learner.checkpoint import Checkpoint
from jumar.parallel.mesh import Mesh
from jumar.recipe.recipe import Recipe
from jumar.runs.folder import RunFolder
from jumar.runs.log import SharedLog
from jumar.runs.pulse import Pulse
from jumar.runs.report.secrets import remember_secrets

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    mesh: Mesh,
    environment: dict[str, str] | None = None,
    pulse: Pulse | None = None,
    site: Site | None = None,
) -> None:
    """`environment` has the device's variables in force, for the record. `pulse` is what a launcher watches."""
    remember_secrets(recipe)
    pulse, shared_log = pulse or Pulse(), SharedLog(mesh.peers)
    pulse.stop.aloud = mesh.peers.rank == 0
    with ExitStack() as signals, pulse.patient(), shared_log.installed(), ExitStack() as cleanup:
        folder = RunFolder(Path(recipe.output).expanduser())
        mesh.peers.from_first(lambda: cleanup.enter_context(folder.claimed("train")))
        context = RunContext(recipe, mesh, folder, pulse, cleanup, site=site or Site())
        parts = build_parts(context)
        job = _Job(context, parts, shared_log)
        if job.reporter:
            machine = {"device": mesh.device.kind, "device_name": mesh.device.name(), "ranks": mesh.peers.size}
            peak = {"peak_tflops": job.gauges.peak_tflops, "peak_source": job.gauges.peak_source}
            folder.amend(
                {"command": "train", **machine, **peak, "environment": environment or {}, "kernels": parts.kernels}
            )
        # Until now a signal has cost no work. From here it waits, also while the job is closed.
        signals.enter_context(pulse.stop)
        try:
            job.run()
        finally:
            pulse.closing = True


class _Job:
    def __init__(self, context: RunContext, parts: Parts, shared_log: SharedLog) -> None:
        self.context, self.shared_log, recipe = context, shared_log, context.recipe
        self.task, plans = parts.task, parts.plans
        self.recorder = Recorder(context)
        self.saver = Saver(context, self.task, plans["policy"], parts.assets)
        checkpoint = self.saver.find_resume()

        self.learner = build_learner(recipe, context.mesh, plans, self.task.steps, taken_by_judges(context))
        if checkpoint:
            self.learner.restore(checkpoint.fill)
        for trainee in self.learner.trainees.values():
            trainee.backend.model.register_forward_hook(context.pulse.count_pass)
        self.gauges = Gauges(context, self.learner.meter)
        self.reporter = None
        if context.is_first:
            done, ranks = self.saver.step, context.mesh.peers.size
            self.reporter = Reporter(recipe, context.folder, done, self.task.steps, context.cleanup, ranks)
            self._announce(checkpoint)
            self.recorder.check_steps(self.saver.step, self.task.steps)

    def run(self) -> None:
        task, saver, pulse = self.task, self.saver, self.context.pulse
        try:
            self._meet()
            task.start(self.learner, saver.step)
            self._meet()
            with pulse.watched():
                self._evaluate(saver.step, saver.step == self.task.steps or task.source.finished)
                loop.run(task.source, self.learner, task.objective, [self._after], saver.step, self._observers())
        except (Interrupted, SaveAndStop) as stop:
            saver.save(self.learner)
            saver.checkpoints.wait()
            saved = f"Step {saver.step} is saved; the same command goes on from there." if saver.step else ""
            cause = str(stop).removesuffix(".") if isinstance(stop, SaveAndStop) else "Stopped by a signal"
            raise type(stop)(f"{cause}. {saved}".strip()) from None
        saver.checkpoints.wait()
        if bridge := self.context.mesh.bridge:
            bridge.ask("end")
            bridge.answer()
        self.shared_log.exchange()
        self.context.mesh.peers.from_first(self._finish)

    def _observers(self) -> loop.Observers:
        return loop.Observers(
            step=self.recorder.profiled,
            source=lambda step: self.learner.meter.phase("sample" if self.context.recipe.is_rl else "data"),
            learner=partial(self.recorder.probed, self.learner.trainees["policy"].backend.model),
        )

    def _meet(self) -> None:
        """Follows work that may be slow on one rank, so that the others don't wait for it in a device collective."""
        self.shared_log.exchange()
        if any(self.context.mesh.peers.gather(self.context.stop.raised)):
            raise Interrupted

    def _after(self, step: loop.Step) -> None:
        step.metrics |= self.gauges.read(step.metrics)
        if self.reporter:
            self.task.record(step.number)
            self.reporter.step(step.number, step.metrics)
        if (profile := self.recorder.summarise(step.number)) and self.reporter:
            self.reporter.display.say(profile.text())
        with self.context.pulse.patient(), self.gauges.between_steps("save"):
            self.saver.step_done(step.number, self.learner, step.last)
        self._meet()
        self.task.check(step.number, step.metrics)
        self._evaluate(step.number, step.last)

    def _evaluate(self, step: int, last: bool) -> None:
        """After the step's checkpoint, so a run that was killed in between makes up for it when it resumes."""
        every, peers = self.context.recipe.train.eval_every, self.context.mesh.peers
        due = self.task.evaluates and (step == 0 or last or (every and step % every == 0))
        if due and not peers.from_first((self.context.folder.path / f"evals/step-{step}.json").exists):
            with self.gauges.between_steps("eval"):
                result = self.task.evaluate()
            if self.reporter:
                self.reporter.evaluation(step, result)
            self._meet()

    def _announce(self, resumed: Checkpoint | None) -> None:
        recipe, mesh = self.context.recipe, self.context.mesh
        dtype = mesh.device.dtype_name(recipe.model.dtype)
        tokens = self.learner.trainees["policy"].budget.micro_tokens
        where = f"{mesh.peers.size} x {mesh.device.kind}"
        log.info("%s: %s in %s on %s, %d tokens a pass.", recipe.task, recipe.model.path, dtype, where, tokens)
        if resumed:
            log.info("Resuming after step %d, from %s.", self.saver.step, resumed.path)
            if self.saver.step == self.task.steps or self.task.source.finished:
                length = "train.epochs" if recipe.train.epochs and not recipe.train.steps else "train.steps"
                log.info("That was the last step. To train on, raise %s; to start anew, set another output.", length)

    def _finish(self) -> None:
        assert self.reporter
        folder, checkpoint = self.context.folder, Checkpoint(self.saver.checkpoints.path(self.saver.step))
        export(checkpoint, folder.model, self.context.recipe.model.export_dtype)
        if self.context.recipe.model.lora:
            export(checkpoint, folder.path / "adapter", adapter=True)
        self.reporter.before_and_after(self.saver.step)
        self.reporter.display.say(f"\nThe model is in {folder.model}")
