"""`jumar rollout`: episodes and their rewards, with no trainer."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jumar.data.chat import ChatFormat
from jumar.devices.pick import device_kind, pick_device
from jumar.errors import JumarError
from jumar.jobs.arena import Arena, sampling_settings
from jumar.jobs.frozen import FrozenModel
from jumar.jobs.on_stations import OnStations
from jumar.jobs.preflight import needs_tokenizer
from jumar.jobs.reporter import Reporter
from jumar.jobs.site import Site, choose_engine
from jumar.jobs.task import Context, Evaluation
from jumar.models.assets import Assets
from jumar.models.hub import locate
from jumar.parallel.mesh import Mesh
from jumar.parallel.placement import place_samplers
from jumar.recipe.recipe import Recipe
from jumar.rollout.endpoint import Endpoint, EndpointPlayer
from jumar.rollout.episode import Group, graded
from jumar.rollout.players import ModelPlayer, Player, RandomPlayer
from jumar.rollout.problem import Problem
from jumar.rollout.runner import play_groups
from jumar.rollout.source import RolloutSource
from jumar.rollout.summary import summarise
from jumar.rollout.transcripts import transcript_lines
from jumar.runs.folder import RunFolder
from jumar.runs.pulse import Pulse
from jumar.seeds import derive_seed
from jumar.types import Request, Session

Players = Callable[[Request, Session, int], Player]


def roll_out(recipe: Recipe) -> None:
    with ExitStack() as cleanup:
        folder, pulse = RunFolder(Path(recipe.output).expanduser()), Pulse()
        cleanup.enter_context(folder.claimed("rollout"))
        model = None
        if recipe.rollout.engine in ("endpoint", "random"):
            chat = _chat_format(recipe) if needs_tokenizer(recipe) else None
        else:
            model = FrozenModel.check(recipe.model, recipe.data)
            chat = model.chat
        site = _site(recipe, model is not None)
        arena = Arena(recipe, chat, pulse.stop, cleanup, site)
        stations = _vllm(recipe, model, site, folder, pulse, cleanup) if model and site.placement.engines else None
        players = _players(recipe, model, stations, cleanup)
        if stations:
            arena.stage.poll = stations.poll
        reporter = Reporter(recipe, folder, 0, arena.steps, cleanup)

        def sampling(wait: Callable[[], Any]) -> Any:
            return stations.run(0, wait) if stations else wait()

        async def play(problems: list[Problem], seed: int, held_out: bool = False) -> list[Group]:
            settings = sampling_settings(recipe, model.assets.stop_tokens if model else frozenset(), held_out)
            size = recipe.rollout.eval.samples if held_out else recipe.rollout.group_size
            groups = await play_groups(problems, size, partial(players, settings), seed)
            if not any(map(graded, groups)):
                raise JumarError(f"Every episode failed. {groups[0][0].origin}: {groups[0][0].error}")
            return groups

        with pulse.stop:
            if problems := arena.problems.held_out():
                playing = arena.stage.start(play(problems, derive_seed(recipe.seed, "eval"), held_out=True))
                groups = sampling(partial(arena.stage.wait, playing))
                reporter.evaluation(0, Evaluation(summarise(groups, pass_at_k=True), list(transcript_lines(groups))))
            algorithm = recipe.algorithm.model_copy(update={"refills": 0})
            source = RolloutSource(
                arena.problems,
                arena.stage,
                play,
                algorithm,
                recipe.train.batch_size,
                recipe.seed,
                arena.steps,
                training=False,
            )
            step = 0
            while step != arena.steps and not source.finished:
                step, began = step + 1, time.perf_counter()
                metrics = sampling(partial(source.batch, step)).metrics
                folder.write_lines(f"rollouts/step-{step}.jsonl", transcript_lines(source.groups))
                reporter.step(step, {"step": step, **metrics, "seconds": time.perf_counter() - began})
        reporter.display.say(f"\nThe transcripts are in {folder.path / 'rollouts'}")


def _chat_format(recipe: Recipe) -> ChatFormat:
    assets = Assets.load(locate(recipe.model, weights=False), recipe.model)
    return ChatFormat.of(assets, recipe.data)


def _site(recipe: Recipe, has_model: bool) -> Site:
    """On this machine's devices."""
    if not (has_model or recipe.placement.judge):
        return Site()
    kind = device_kind(recipe.device)
    return Site(place_samplers(recipe, kind.kind, choose_engine(recipe, kind.kind), kind.count()))


def _vllm(
    recipe: Recipe, model: FrozenModel, site: Site, folder: RunFolder, pulse: Pulse, cleanup: ExitStack
) -> OnStations:
    """One device reads the weights and sends them, as a trainer would."""
    device, blueprint = pick_device(recipe.device), model.blueprint
    dtype = device.dtype(recipe.model.dtype)
    context = Context(recipe, Mesh(device), folder, pulse, cleanup, model.assets, model.chat, site=site)
    return OnStations(context, lambda: ((n, blueprint.read(n).to(device.torch, dtype)) for n in blueprint.shapes))


def _players(recipe: Recipe, model: FrozenModel | None, stations: OnStations | None, cleanup: ExitStack) -> Players:
    if model:
        sampler, chat = stations.sampler if stations else model.serve(recipe, cleanup), model.chat
        return lambda settings, session, seed: ModelPlayer(sampler, chat, settings, recipe.data.max_length, seed)
    if recipe.rollout.endpoint:
        endpoint = Endpoint(recipe.rollout.endpoint)
        return lambda settings, session, seed: EndpointPlayer(endpoint, settings, seed)
    return lambda settings, session, seed: RandomPlayer(session, seed)
