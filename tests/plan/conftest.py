import json

import pytest


@pytest.fixture
def plan(job, capsys):
    """`jumar plan --json` of job.yaml, or of another recipe."""

    def planned(*arguments, recipe="job.yaml"):
        capsys.readouterr()
        return json.loads(job.command("plan", recipe, *arguments, "--json"))

    return planned
