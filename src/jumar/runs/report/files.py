"""Reads a run's files, which a run in progress may be writing or deleting."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Files:
    """What is damaged is left out, and named in `faults`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: dict[str, str] = {}

    def by_step(self, pattern: str) -> list[tuple[int, Path]]:
        found = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in self.path.glob(pattern))
        return sorted((int(name[1]), path) for name, path in found if name)

    def lines(self, path: Path) -> Iterator[str]:
        try:
            with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
                yield from file
        except FileNotFoundError:
            return
        except OSError as error:
            self.fault(path, f"can't be read: {error.strerror}")

    def rows(self, path: Path) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self.lines(path), 1):
            if (row := _parsed(line)) is not None:
                yield row
            elif line.strip() and (line.endswith("\n") or (number == 1 and not line.startswith("{"))):
                self.fault(path, f"has no JSON object in line {number}, which is left out")

    def fields(self, path: Path) -> dict[str, Any]:
        if (fields := _parsed("".join(self.lines(path)))) is None and path.exists():
            self.fault(path, "holds no JSON object, and is left out")
        return fields or {}

    def fault(self, path: Path, what: str) -> None:
        """The first of each file counts."""
        self.faults.setdefault(str(path), f"{path} {what}.")


def number(value: Any) -> float | None:
    """With the digits that a chart can use; None for anything that is no finite number."""
    if not isinstance(value, int | float) or not abs(value) < 1e300 or not math.isfinite(value):
        return None
    return float(f"{value:.6g}") if isinstance(value, float) else int(value)


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
