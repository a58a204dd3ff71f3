"""One rank's recorded step, reduced to a split of its time and a ranking of its operators."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from jumar.errors import InputError
from jumar.runs.profile.chrome import Event, read_events

ASCEND_OUTPUT = "ASCEND_PROFILER_OUTPUT"
PARTS = ("compute", "communication", "data", "sampling", "idle")
_KEPT_OPERATORS = 40
_ON_A_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_COLLECTIVE = re.compile(r"nccl|hcom_|hccl", re.I)
_MARKED = {"jumar::sample": "sampling", "jumar::data": "data", "jumar::pack": "data", "jumar::wait": "communication"}


class OperatorTime(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    name: str
    seconds: float
    calls: int
    core: str = ""  # on Ascend, such as AI_CORE or AI_CPU


class Digest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    rank: int
    compute: float = 0.0  # seconds; the five parts do not overlap
    communication: float = 0.0
    data: float = 0.0
    sampling: float = 0.0
    idle: float = 0.0
    operators: list[OperatorTime] = []  # the costliest
    operator_seconds: float = 0.0  # of all of them

    @property
    def seconds(self) -> float:
        return sum(getattr(self, part) for part in PARTS)


def digest(source: Path, rank: int) -> Digest:
    """`source` is a Chrome trace, or a folder such as torch_npu's ASCEND_PROFILER_OUTPUT."""
    trace = source / "trace_view.json" if source.is_dir() else source
    events = read_events(trace) if trace.exists() or trace == source else []
    on_device = [event for event in events if event.category in _ON_A_GPU or event.name == "Computing"]
    if not on_device and (table := source / "step_trace_time.csv").exists():
        split = _ascend_split(table)
    else:
        split = _split(events, on_device)
    if not sum(split.values()) > 0:
        raise InputError(f"{source} has no timed events.")
    if (table := source / "kernel_details.csv").exists():
        timed = _ascend_kernels(table)
    elif kernels := [event for event in on_device if event.category in _ON_A_GPU]:
        timed = ((e.name, "", e.stop - e.start) for e in kernels if not _COLLECTIVE.match(e.name))
    else:
        timed = _own_times(event for event in events if _is_operator(event))
    operators = _ranked(timed)
    seconds = {part: microseconds / 1e6 for part, microseconds in split.items()}
    total = sum(operator.seconds for operator in operators)
    return Digest(rank=rank, operators=operators[:_KEPT_OPERATORS], operator_seconds=total, **seconds)


def _split(events: list[Event], on_device: list[Event]) -> dict[str, float]:
    """Gives each instant to one part. A collective counts only where no computation hides it."""
    on_host = [event for event in events if not event.category.startswith("gpu_user")]  # torch repeats ranges there
    window = [event for event in on_host if event.name == "jumar::step"] or events
    if not window:
        return {}
    spans: dict[str, list[Event]] = defaultdict(list)
    for event in on_host:
        if part := _MARKED.get(event.name):
            spans[part].append(event)
        elif event.name.startswith("gloo:") or event.name == "Communication":
            spans["communication"].append(event)
    for event in on_device or filter(_is_operator, events):
        spans["communication" if _COLLECTIVE.match(event.name) else "compute"].append(event)

    now, end = min(event.start for event in window), max(event.stop for event in window)
    edges = [(at, part, turn) for part in spans for e in spans[part] for at, turn in ((e.start, 1), (e.stop, -1))]
    under_way, split = Counter[str](), dict.fromkeys(PARTS, 0.0)
    for at, part, turn in [*sorted(edges), (end, "idle", 0)]:
        if (until := min(at, end)) > now:
            owner = next((p for p in ("sampling", "compute", "communication", "data") if under_way[p] > 0), "idle")
            split[owner], now = split[owner] + until - now, until
        under_way[part] += turn
    return split


def _is_operator(event: Event) -> bool:
    """Autograd's nodes are operators to the profiler too, but they hold Python and waits."""
    return event.name.startswith(("aten::", "mkldnn::"))


def _own_times(events: Iterable[Event]) -> Iterator[tuple[str, str, float]]:
    """Each operator's time, less that of the operators that it calls."""
    ordered = sorted(events, key=lambda event: (event.thread, event.start, -event.stop))
    own = [event.stop - event.start for event in ordered]
    callers: list[int] = []
    for index, event in enumerate(ordered):
        while callers and (ordered[callers[-1]].thread != event.thread or ordered[callers[-1]].stop <= event.start):
            callers.pop()
        if callers:
            own[callers[-1]] -= event.stop - event.start
        callers.append(index)
    return ((event.name, "", max(time, 0.0)) for event, time in zip(ordered, own, strict=True))


def _ranked(timed: Iterable[tuple[str, str, float]]) -> list[OperatorTime]:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, core, microseconds in timed:
        times[name, core].append(microseconds)
    found = [
        OperatorTime(name=name, core=core, seconds=sum(t) / 1e6, calls=len(t)) for (name, core), t in times.items()
    ]
    return sorted(found, key=lambda operator: -operator.seconds)


def _ascend_split(table: Path) -> dict[str, float]:
    columns = {"compute": "Computing", "communication": "Communication(Not Overlapped)", "idle": "Free"}
    rows = list(_rows(table, (), tuple(columns.values())))
    return {part: sum(numbers[index] for _, numbers in rows) for index, part in enumerate(columns)}


def _ascend_kernels(table: Path) -> Iterator[tuple[str, str, float]]:
    for (kind, name, core), (duration,) in _rows(table, ("Type", "Name", "Accelerator Core"), ("Duration(us)",)):
        if core not in ("HCCL", "COMMUNICATION") and not _COLLECTIVE.match(kind):
            yield name if kind in ("", "N/A") else kind, core, duration


def _rows(table: Path, texts: tuple[str, ...], numbers: tuple[str, ...]) -> Iterator[tuple[list[str], list[float]]]:
    try:
        with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.DictReader(file, restval="")
            if missing := [name for name in (*texts, *numbers) if name not in (reader.fieldnames or ())]:
                raise InputError(f"{table} has no column '{missing[0]}'.")
            for row in reader:
                if not any(row[name].strip() for name in texts or numbers):  # a spreadsheet's blank row, or its total
                    continue
                values = [0.0 if row[name].strip() == "N/A" else float(row[name]) for name in numbers]
                if not all(map(math.isfinite, values)):
                    raise ValueError("a time is not finite")
                yield [row[name].strip() for name in texts], values
    except OSError as error:
        raise InputError(f"Can't read {table}: {error.strerror}.") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}.") from None
