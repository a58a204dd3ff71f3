import json
import sys
from functools import cache
from pathlib import Path

import pytest

from jumar.cli import main
from tests.support.templates import assistant, user

REWARDS = """
def letters(response, row):
    print("grading")
    return sum(map(str.isalpha, response.encode("ascii", "ignore").decode())) / 6

def constant(response, row):
    return 0.0

def squared(logprobs, power=2):
    return logprobs**2
"""


@pytest.fixture
def verify(job, capsys, monkeypatch):
    """`verify(task, *arguments)` is the result of `jumar verify --json`, on a small recipe of that task."""
    Path("own.py").write_text(REWARDS)
    chats = [[user(f"Sum {n}?"), assistant(f"It is {n * 7}." * (1 + n % 2))] for n in range(6)]
    chats[1] += [user("Sure?"), assistant("No", loss_mask=0), user("So?"), assistant("\nYes.")]
    rows = {
        "pretrain": [{"text": f"Day {n}: we climbed on." * (1 + n % 2)} for n in range(6)],
        "sft": [{"messages": chat} for chat in chats],
        "dpo": [{"prompt": f"Sum {n}?", "chosen": f"It is {n}.", "rejected": "\nIt is not."} for n in range(6)],
        "rlvr": [{"prompt": f"Question {n}?"} for n in range(6)],
    }

    def prepare(task):
        job.recipe(
            task=task,
            data={"train": job.rows(rows.get(task, rows["sft"])), "shuffle": False},
            train={"batch_size": 2 if task in ("rlvr", "agentic") else 4},
            reward="own.py:letters",
            rollout={"group_size": 3, "max_new_tokens": 6, "temperature": 0.8},
            **({"env": {"name": "frozen_lake", "max_turns": 2}} if task == "agentic" else {}),
        )

    def run(task, *arguments, status=0):
        prepare(task)
        monkeypatch.setattr(sys, "argv", ["jumar", "verify", "job.yaml", "--json", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        out, run.said = capsys.readouterr()
        assert stopped.value.code == status, run.said + out
        assert "Traceback" not in run.said, run.said
        return json.loads(out) if out else None

    run.prepare = prepare
    return run


@pytest.fixture(scope="session")
def pictured(tmp_path_factory):
    """`pictured(family)` is a vision model, and rows with no picture, a shared one, and a clip before two."""
    from tests.support.media import noise, save_clip, save_picture
    from tests.support.vision import save_tiny_vision

    folder = tmp_path_factory.mktemp("pictures")
    one, other = save_picture(folder / "a.png", 60, 100, 1), save_picture(folder / "b.png", 64, 64, 2)
    clip = save_clip(folder / "c.mp4", [noise(48, 80, seed) for seed in range(12)])
    rows = [
        {"messages": [user("Hi"), assistant("Hello")]},
        {"messages": [user("<image>?"), assistant("A <|image_pad|>")], "images": [one]},
        {"messages": [user("<video> <image><image>?"), assistant("Both")], "images": [other, one], "videos": [clip]},
        {"messages": [user("<image>?"), assistant("Bb")], "images": [one]},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return cache(lambda family: (save_tiny_vision(tmp_path_factory.mktemp(family), family), str(folder / "rows.jsonl")))


@pytest.fixture(scope="session")
def filmed(tmp_path_factory):
    """`filmed(kind)` is a Wan pipeline, and a folder of clips."""
    from tests.support.wan import save_clips, save_pipeline

    save_clips(clips := tmp_path_factory.mktemp("videos") / "clips", 3)
    return cache(lambda kind: (save_pipeline(tmp_path_factory.mktemp(kind), kind), str(clips)))
