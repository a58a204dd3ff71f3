"""Errors that the command line prints as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class JumarError(Exception):
    """A fault whose message names the cause and what to do."""

    exit_status = 1


class InputError(JumarError):
    """The recipe, the data or the model is at fault."""

    exit_status = 2


class EpisodeError(JumarError):
    """A grader or an environment failed. That costs one episode, and is not the model's failure."""


class Interrupted(JumarError):
    """A signal asked the run to stop."""


class SaveAndStop(JumarError):
    """Rewards, environments or the sampler are at fault. The weights are sound, so the run saves before it stops."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}."


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} is not installed. In Jumar's folder, run: pip install '.[{extra}]'")
