import json
from pathlib import Path
from typing import Annotated

import typer

from jumar.errors import InputError

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its metrics.jsonl.", show_default=False)]


def compare(
    one: Run,
    other: Run,
    metric: Annotated[str | None, typer.Option(help="Unset, loss; or reward, for two RL runs.")] = None,
    tolerance: Annotated[float, typer.Option(help="The relative gap that still counts as together.")] = 0.01,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find the step at which two runs' curves part. Exits with 1 if they do."""
    from jumar.diagnose.curves import as_text, compare_runs

    if not 0 <= tolerance < 1:
        raise InputError(f"--tolerance is a share, from 0 to below 1, such as 0.01 for 1%; not {tolerance:g}.")
    result = compare_runs((one.expanduser(), other.expanduser()), metric, tolerance)
    print(json.dumps(result) if as_json else as_text(result))
    raise typer.Exit(int(result["parts_at"] is not None))
