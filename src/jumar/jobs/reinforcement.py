"""RLVR and agentic RL: batches come from the policy's own episodes."""

from functools import partial

from jumar.jobs.arena import Arena, sampling_settings
from jumar.jobs.learners import spare_bytes
from jumar.jobs.samplers import built_in_sampler
from jumar.jobs.task import Context, Evaluation, Task
from jumar.learner.learner import Learner
from jumar.objectives.policy_gradient import PolicyGradient
from jumar.rollout.episode import Group
from jumar.rollout.players import ModelPlayer
from jumar.rollout.problem import Problem
from jumar.rollout.source import RolloutSource
from jumar.rollout.summary import summarise
from jumar.rollout.transcripts import transcript_lines
from jumar.seeds import derive_seed


class Reinforcement(Task):
    source: RolloutSource

    def __init__(self, context: Context) -> None:
        self._context = context
        recipe = context.recipe
        self._arena = Arena(recipe, context.chat, context.stop, context.cleanup)
        self.steps, self.evaluates = self._arena.steps, bool(self._arena.problems.held_out())
        play = partial(self._play, held_out=False)
        self.source = RolloutSource(self._arena.problems, play, recipe.algorithm, recipe.train.batch_size, recipe.seed)
        self.objective = PolicyGradient(recipe.algorithm, recipe.rollout.temperature, recipe.rollout.max_new_tokens)

    def start(self, learner: Learner, done: int) -> None:
        context, self._policy = self._context, learner.trainees["policy"].backend
        spare = spare_bytes(context.mesh, [trainee.backend for trainee in learner.trainees.values()])
        self._sampler = built_in_sampler(context.recipe, context.assets, context.mesh.device, spare)
        context.cleanup.callback(self._sampler.close)

    def evaluate(self) -> Evaluation:
        groups = self._play(self._arena.problems.held_out(), derive_seed(self._context.recipe.seed, "eval"), True)
        return Evaluation(summarise(groups, pass_at_k=True), list(transcript_lines(groups)))

    def record(self, step: int) -> None:
        if self._context.recipe.rollout.dump:
            self._context.folder.write_lines(f"rollouts/step-{step}.jsonl", transcript_lines(self.source.groups))

    def _play(self, problems: list[Problem], seed: int, held_out: bool) -> list[Group]:
        context, recipe = self._context, self._context.recipe
        settings = sampling_settings(recipe, context.assets.stop_tokens, held_out)
        player = partial(ModelPlayer, self._sampler, context.chat, settings, recipe.data.max_length)
        size = recipe.rollout.eval.samples if held_out else recipe.rollout.group_size
        with self._sampler.serving(self._policy.whole_model()):
            return self._arena.play(problems, size, lambda session, seed: player(seed), seed)
