"""Drives the command line in this process."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from jumar.cli import main


class Job:
    def __init__(self, model, capsys, monkeypatch):
        self.model, self._capsys, self._monkeypatch = model, capsys, monkeypatch

    def rows(self, rows, name="rows.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    def recipe(self, **fields):
        base = {"output": "run", "device": "cpu", "model": {"path": str(self.model)}, "tracking": {"to": []}}
        Path("job.yaml").write_text(yaml.safe_dump(base | fields))

    def command(self, *arguments, status=0):
        """What it printed, on both streams."""
        self._monkeypatch.setattr(sys, "argv", ["jumar", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = "".join(self._capsys.readouterr())
        assert stopped.value.code == status, printed
        assert "Traceback" not in printed, printed
        return printed

    def train(self, *overrides, status=0):
        return self.command("train", "job.yaml", *overrides, status=status)

    def rollout(self, *overrides, status=0):
        return self.command("rollout", "job.yaml", *overrides, status=status)

    def lines(self, name="metrics.jsonl", run="run"):
        return [json.loads(line) for line in Path(run, name).read_text().splitlines()]

    def evaluation(self, step, run="run"):
        return json.loads(Path(run, f"evals/step-{step}.json").read_text())
