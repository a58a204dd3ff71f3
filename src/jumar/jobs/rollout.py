"""`jumar rollout`: episodes and their rewards, with no trainer."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jumar.data.chat import ChatFormat
from jumar.errors import JumarError
from jumar.jobs.arena import Arena, sampling_settings
from jumar.jobs.frozen import FrozenModel
from jumar.jobs.preflight import needs_tokenizer
from jumar.jobs.reporter import Reporter
from jumar.jobs.task import Evaluation
from jumar.models.assets import Assets
from jumar.models.hub import locate
from jumar.recipe.recipe import Recipe
from jumar.rollout.endpoint import Endpoint, EndpointPlayer
from jumar.rollout.episode import Group, graded
from jumar.rollout.players import ModelPlayer, Player, RandomPlayer
from jumar.rollout.problem import Problem
from jumar.rollout.source import RolloutSource
from jumar.rollout.summary import summarise
from jumar.rollout.transcripts import transcript_lines
from jumar.runs.folder import RunFolder
from jumar.runs.signals import StopRequest
from jumar.seeds import derive_seed
from jumar.types import Request, Session

Players = Callable[[Request, Session, int], Player]


def roll_out(recipe: Recipe) -> None:
    with ExitStack() as cleanup:
        folder, stop = RunFolder(Path(recipe.output).expanduser()), StopRequest()
        cleanup.enter_context(folder.claimed("rollout"))
        model = None
        if recipe.rollout.engine in ("endpoint", "random"):
            chat = _chat_format(recipe) if needs_tokenizer(recipe) else None
        else:
            model = FrozenModel.check(recipe.model, recipe.data.template_options, recipe.data.max_length)
            chat = model.chat
        arena = Arena(recipe, chat, stop, cleanup)
        players = _players(recipe, model, cleanup)
        reporter = Reporter(recipe, folder, 0, arena.steps, cleanup)

        def play(problems: list[Problem], seed: int, held_out: bool = False) -> list[Group]:
            settings = sampling_settings(recipe, model.assets.stop_tokens if model else frozenset(), held_out)
            size = recipe.rollout.eval.samples if held_out else recipe.rollout.group_size
            groups = arena.play(problems, size, partial(players, settings), seed)
            if not any(map(graded, groups)):
                raise JumarError(f"Every episode failed. {groups[0][0].origin}: {groups[0][0].error}")
            return groups

        with stop:
            if problems := arena.problems.held_out():
                groups = play(problems, derive_seed(recipe.seed, "eval"), held_out=True)
                reporter.evaluation(0, Evaluation(summarise(groups, pass_at_k=True), list(transcript_lines(groups))))
            algorithm = recipe.algorithm.model_copy(update={"refills": 0})
            source = RolloutSource(
                arena.problems, play, algorithm, recipe.train.batch_size, recipe.seed, training=False
            )
            step = 0
            while step != arena.steps and not source.finished:
                step, began = step + 1, time.perf_counter()
                metrics = source.batch(step).metrics
                folder.write_lines(f"rollouts/step-{step}.jsonl", transcript_lines(source.groups))
                reporter.step(step, {"step": step, **metrics, "seconds": time.perf_counter() - began})
        reporter.display.say(f"\nThe transcripts are in {folder.path / 'rollouts'}")


def _chat_format(recipe: Recipe) -> ChatFormat:
    assets = Assets.load(locate(recipe.model, weights=False), recipe.model)
    return ChatFormat(assets.tokenizer, recipe.data.template_options)


def _players(recipe: Recipe, model: FrozenModel | None, cleanup: ExitStack) -> Players:
    if model:
        sampler, chat = model.serve(recipe, cleanup), model.chat
        return lambda settings, session, seed: ModelPlayer(sampler, chat, settings, recipe.data.max_length, seed)
    if recipe.rollout.endpoint:
        endpoint = Endpoint(recipe.rollout.endpoint)
        return lambda settings, session, seed: EndpointPlayer(endpoint, settings, seed)
    return lambda settings, session, seed: RandomPlayer(session, seed)
