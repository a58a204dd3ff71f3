import importlib.util
import random

import pytest

from jumar.errors import InputError
from tests.support.episodes import play, play_all

ECHO = """
import gymnasium

class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)

    def reset(self, *, seed=None, options=None):
        return f"Say {seed}", {}

    def step(self, action):
        return action, float(action == "3"), False, True, {"is_success": action == "3"}

gymnasium.register("Echo-v0", Echo)
"""


@pytest.mark.skipif(not importlib.util.find_spec("gem"), reason="gem-llm is not installed")
def test_bisection_wins_a_gem_game():
    bounds = [1, 20]

    def bisect(_, observation):
        if "is higher than" in observation.state:
            bounds[0] = sum(bounds) // 2 + 1
        elif "is lower than" in observation.state:
            bounds[1] = sum(bounds) // 2 - 1
        return rf"\boxed{{{sum(bounds) // 2}}}"

    block = {"name": "gem:game:GuessTheNumber-v0-hard", "options": {"min_number": 1, "max_number": 20, "max_turns": 9}}
    won, drawn = play_all(block, [(bisect, 2**60), (lambda session, _: session.random_reply(random.Random(0)), 1)])
    assert "Congratulations" in won[-1].state and won[-1].reward == 1
    assert won[0].state.endswith("Enter your next guess.") and "you guessed" in drawn[1].state


def test_a_gymnasium_game_with_named_actions():
    options = {"desc": ["SF", "HG"], "is_slippery": False, "action_lookup": {1: "down", 2: "right"}}
    replies = ["hm", "<answer>right</answer>", "<answer>down</answer>"]
    first, *later = play({"name": "gymnasium:FrozenLake-v1", "options": options}, replies)
    assert first.state == "[S]F\nHG" and "down, right" in first.messages[0]["content"]
    assert [(turn.valid, turn.reward, turn.done) for turn in later] == [(0, 0, 0), (1, 0, 0), (1, 1, 1)]


@pytest.mark.parametrize("name", ["gymnasium:echo_env:Echo-v0", "{folder}/echo_env.py:Echo"])
def test_a_gymnasium_text_environment_by_id_or_by_class(tmp_path, monkeypatch, name):
    (tmp_path / "echo_env.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    first, last = play({"name": name.format(folder=tmp_path)}, ["3"], seed=3)
    assert (first.state, last.reward, last.done, last.success) == ("Say 3", 1, True, True)


@pytest.mark.parametrize(("name", "message"), [("CartPole-v1", "no text to show"), ("FrozenLak-v1", "FrozenLake")])
def test_what_cannot_be_played_is_refused_at_once(name, message):
    with pytest.raises(InputError, match=message):
        play_all({"name": f"gymnasium:{name}"}, [])
