import json
import sys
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

def squared(logprobs):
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

    def run(task, *arguments, status=0):
        job.recipe(
            task=task,
            data={"train": job.rows(rows.get(task, rows["sft"])), "shuffle": False},
            train={"batch_size": 2 if task in ("rlvr", "agentic") else 4},
            reward="own.py:letters",
            rollout={"group_size": 3, "max_new_tokens": 6, "temperature": 0.8},
            **({"env": {"name": "frozen_lake", "max_turns": 2}} if task == "agentic" else {}),
        )
        monkeypatch.setattr(sys, "argv", ["jumar", "verify", "job.yaml", "--json", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        out, run.said = capsys.readouterr()
        assert stopped.value.code == status, run.said + out
        assert "Traceback" not in run.said, run.said
        return json.loads(out) if out else None

    return run
