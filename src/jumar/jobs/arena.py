"""Everything needed to play a recipe's episodes: its problems, their rewards, and an event loop."""

import asyncio
from contextlib import ExitStack

import numpy as np

from jumar.data.chat import ChatFormat
from jumar.data.encoders import encoder_for
from jumar.data.feed import Feed
from jumar.errors import InputError, Interrupted
from jumar.recipe.recipe import Recipe
from jumar.rewards.grader import Grader
from jumar.rollout.episode import Group
from jumar.rollout.problem import Problem, Problems
from jumar.rollout.questions import Questions
from jumar.rollout.runner import NewPlayer, play_groups
from jumar.runs.signals import StopRequest
from jumar.types import Alone, Request


class Arena:
    """It lives on the first rank only."""

    def __init__(self, recipe: Recipe, chat: ChatFormat, stop: StopRequest, cleanup: ExitStack) -> None:
        self._stop = stop
        self._loop = cleanup.enter_context(asyncio.Runner())
        self.problems: Problems
        self.steps: int | None
        reserved = max(recipe.rollout.max_new_tokens, recipe.rollout.eval.max_new_tokens or 0)
        if reserved >= recipe.data.max_length:
            raise InputError(
                f"rollout.max_new_tokens ({reserved}) leaves no room for a prompt in data.max_length "
                f"({recipe.data.max_length}). Raise data.max_length."
            )
        grader = Grader(recipe.reward, recipe.grading)
        cleanup.callback(grader.close)
        feed = Feed(recipe, encoder_for("rlvr", chat, recipe.data, reserved), Alone())
        cleanup.callback(feed.close)
        self.problems, self.steps = Questions(feed, grader), feed.steps

    def play(self, problems: list[Problem], size: int, new_player: NewPlayer, seed: int) -> list[Group]:
        """Gives up at once when the run is asked to stop: sampling can outlast a scheduler's grace period."""

        async def watched() -> list[Group]:
            playing = asyncio.create_task(play_groups(problems, size, new_player, seed))
            while not playing.done():
                if self._stop.raised:
                    playing.cancel()
                await asyncio.wait([playing], timeout=0.2)
            if playing.cancelled():
                raise Interrupted("Stopped while sampling.")
            return playing.result()

        return self._loop.run(watched())


def sampling_settings(recipe: Recipe, stop_tokens: frozenset[int], held_out: bool) -> Request:
    """A request that lacks only its prompt and seed."""
    rollout = recipe.rollout
    own = rollout.eval if held_out else rollout
    return Request(
        tokens=np.zeros(0, np.int32),
        max_new_tokens=own.max_new_tokens or rollout.max_new_tokens,
        seed=0,
        temperature=own.temperature,
        top_k=own.top_k,
        top_p=own.top_p,
        stop_tokens=stop_tokens | frozenset(rollout.stop_tokens),
        stop_strings=tuple(rollout.stop),
    )
