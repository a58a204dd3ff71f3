"""Jumar against its peer on the same rows, model, precision and threads: `python benchmarks/speed`."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

from turns import Timed, run_steps
from workloads import MODEL, WORKLOADS, write_dense, write_moe, write_rows, write_teacher

from jumar.devices.pick import device_kind

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
parser.add_argument("--data", type=Path, help="a folder with the workloads' JSONL files; without it, rows are made up")
parser.add_argument("--device", default="auto", choices=["auto", "npu", "cuda", "cpu"])
parser.add_argument("--pairs", type=int, default=3, help="runs of both trainers; the table has their median")
parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that is left out")
parser.add_argument("--tune", action="store_true", help="try each of the peer's settings, and keep the fastest")
parser.add_argument("--unshared", action="store_true", help="also time Jumar with train.share_prefixes: false")
parser.add_argument("--offline", action="store_true", help="use a random model of the same shape, made here")
options = parser.parse_args()
if unknown := [name for name in options.workloads if name not in WORKLOADS]:
    parser.error(f"no workload is called {unknown[0]}")


class Run(Timed):
    """One trainer on one workload."""

    def __init__(self, cleanup, **asked):
        self.title = f"{asked['workload']}: {asked['trainer']} {asked['settings']}"
        self.scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        asked |= {"scratch": str(self.scratch), "steps": options.steps + 1, "device": options.device}
        with (self.scratch / "log").open("w") as log:
            super().__init__(cleanup, [Path(__file__).with_name("contender.py"), json.dumps(asked)], log)

    def result(self):
        if not (file := self.scratch / "result.json").exists():
            end = (self.scratch / "log").read_text()[-1500:]
            print(f"  {self.title} failed with status {self.process.wait()}:\n{end}", file=sys.stderr)
            return None
        result = json.loads(file.read_text())
        result["step"] = fmean(self.seconds[1:])
        print(f"  {self.title} {result['step']:.2f} s, {result['peak'] / 2**30:.2f} GiB", file=sys.stderr)
        return result


def side_by_side(contenders, **job):
    if len(contenders) > 1 and device_kind(options.device).kind != "cpu":  # each may plan with all of its memory
        return [result for contender in contenders for result in side_by_side([contender], **job)]
    with ExitStack() as cleanup:
        runs = [Run(cleanup, trainer=trainer, settings=settings, **job) for trainer, settings in contenders]
        run_steps(runs, options.steps + 1)
        return [run.result() for run in runs]


def fastest_settings(work, job):
    """Each challenges the best so far, so that only two are in memory."""
    best = work.settings[0]
    for other in work.settings[1:]:
        own, challenger = side_by_side([(work.peer, best), (work.peer, other)], **job)
        if challenger and (not own or challenger["step"] < own["step"]):
            best = other
    return best


def compare(name, scratch):
    work, model = WORKLOADS[name], str(scratch / "dense") if options.offline else MODEL
    job = {"workload": name, "model": model, "teacher": None, "data": str(options.data or scratch)}
    for key, is_wanted, write in (("model", work.moe, write_moe), ("teacher", work.taught, write_teacher)):
        if is_wanted:
            write(scratch / name, model)
            job[key] = str(scratch / name)
    contenders = [(work.peer, fastest_settings(work, job) if options.tune else work.settings[0]), ("jumar", {})]
    contenders += [("jumar", {"share": False})] * options.unshared
    pairs = [side_by_side(contenders, **job) for _ in range(options.pairs)]
    if not all(map(all, pairs)):
        sys.exit(f"{name} could not be compared.")
    peer, ours, *apart = zip(*pairs, strict=True)
    seconds = (f"{median(run['step'] for run in runs):.1f}" for runs in (peer, ours))
    memory = (f"{max(run['peak'] for run in runs) / 2**30:.1f}" for runs in (peer, ours))
    floor = median(fmean(run["flops"][1:]) / run["step"] for run in ours) / max(run["rate"] for run in peer + ours)
    cells = [name, work.peer, *seconds, ratio(peer, ours), *memory, f"{floor:.0%}", *(ratio(r, ours) for r in apart)]
    return f"| {' | '.join(cells)} |"


def ratio(slower, faster):
    ratios = [first["step"] / second["step"] for first, second in zip(slower, faster, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


titles = ["Workload", "Peer", "Peer, s", "Jumar, s", "Ratio", "Peer, GiB", "Jumar, GiB", "Matmul floor / Jumar"]
titles += ["Gain from sharing"] * options.unshared
with tempfile.TemporaryDirectory() as folder:
    write_rows(Path(folder))
    if options.offline:
        write_dense(Path(folder, "dense"))
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", sep="\n", flush=True)
    for name in options.workloads:
        print(compare(name, Path(folder)), flush=True)
