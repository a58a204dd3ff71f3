"""A run keeps its digests in profile.json, so that a summary outlasts the traces and needs no second reading."""

import json
import re
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, ValidationError

from jumar.errors import InputError
from jumar.runs.folder import RunFolder
from jumar.runs.profile.digest import ASCEND_OUTPUT, Digest, digest
from jumar.runs.profile.summary import Summary

_FILE, _FORMAT = "profile.json", 1
_OWN_TRACE = re.compile(r"step-(\d+)-rank-(\d+)\.json")
_RANK = re.compile(r"(?:rank|profiler_info)[-_]?(\d+)")


class _Stored(BaseModel):
    format: int = _FORMAT
    steps: dict[int, list[Digest]] = {}


def trace_path(folder: RunFolder, step: int, rank: int) -> Path:
    return folder.path / f"profile/step-{step}-rank-{rank}.json"


def best_source(trace: Path) -> Path:
    """torch_npu's tables, where it has left some beside a run's trace."""
    return next(trace.with_suffix("").glob(f"*/{ASCEND_OUTPUT}"), trace)


def keep(folder: RunFolder, step: int, ranks: list[Digest]) -> None:
    stored = _read(folder)
    stored.steps[step] = ranks
    folder.write(_FILE, stored.model_dump_json())


def summaries_of_run(folder: RunFolder, unread_too: bool) -> list[Summary]:
    """With `unread_too`, also of the steps that have only their traces."""
    steps, unread = _read(folder).steps, defaultdict(list)
    for trace in folder.path.glob("profile/*.json") if unread_too else ():
        if (name := _OWN_TRACE.fullmatch(trace.name)) and int(name[1]) not in steps:
            unread[int(name[1])].append(digest(best_source(trace), int(name[2])))
    return [_summary(f"step {step}", ranks) for step, ranks in sorted((steps | unread).items()) if ranks]


def summaries_of_traces(path: Path) -> list[Summary]:
    """Of one trace, or of a folder with a trace or an ASCEND_PROFILER_OUTPUT for each rank. Empty if there are none."""
    if path.is_file() or any((path / name).exists() for name in ("kernel_details.csv", "step_trace_time.csv")):
        sources = [path]
    else:
        sources = sorted(found for depth in range(3) for found in path.glob("*/" * depth + ASCEND_OUTPUT))
        sources = sources or sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
    by_step: dict[int | None, list[Path]] = defaultdict(list)
    for source in sources:
        step = re.search(r"step-(\d+)-rank", str(source))
        by_step[int(step[1]) if step else None].append(source)
    return [
        _summary(f"step {step}" if step else str(path), [digest(s, _rank_of(s, i)) for i, s in enumerate(own)])
        for step, own in sorted(by_step.items(), key=lambda item: item[0] or 0)
    ]


def _rank_of(source: Path, otherwise: int) -> int:
    names = [file.name for file in source.parent.glob("profiler_info_*.json")] if source.is_dir() else []
    names += [source.name, *[parent.name for parent in source.parents[:2] if source.is_dir()]]
    return next((int(found[1]) for name in names if (found := _RANK.search(name))), otherwise)


def _summary(title: str, ranks: list[Digest]) -> Summary:
    return Summary(title, sorted(ranks, key=lambda rank: rank.rank))


def _read(folder: RunFolder) -> _Stored:
    if not (path := folder.path / _FILE).exists():
        return _Stored()
    try:
        if json.loads(text := path.read_text(encoding="utf-8-sig"))["format"] > _FORMAT:
            raise InputError(f"{path} was written by a newer Jumar.")
        return _Stored.model_validate_json(text)
    except (ValueError, KeyError, TypeError, RecursionError, ValidationError):
        raise InputError(f"{path} is damaged. Delete it, and the traces are read again.") from None
