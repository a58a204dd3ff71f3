"""Memory and open files over a long RL run: `python benchmarks/endurance.py [KEY=VALUE...]`.

A tiny random model trains for 500 steps through the command line, with a reward in worker processes, TensorBoard and
dumps, and a checkpoint and an evaluation every 25 steps. Figures are summed over the command's processes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median_low

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.models import save_tiny
from tests.support.scenarios import Scenario

STEPS, WINDOW = 500, 100


def reading(command):
    processes = [command, *command.children(recursive=True)]
    figures = [(one.memory_info().rss >> 20, one.num_fds(), one.num_threads(), 1) for one in processes]
    return [sum(column) for column in zip(*figures, strict=True)]


def watch(folder, overrides):
    train = {"steps": STEPS, "save_every": 25, "eval_every": 25}
    blocks = {"train": train, "data": {"eval": str(folder / "rows.jsonl")}, "tracking": {"to": ["tensorboard"]}}
    job = Scenario(folder, save_tiny(folder / "model"), "rlvr", optimizer={"lr": 1e-4}, **blocks)
    metrics, readings = folder / "run/metrics.jsonl", defaultdict(list)
    arguments = [sys.executable, "-m", "jumar", "train", job.recipe, f"output={folder / 'run'}", *overrides]
    command = psutil.Popen(arguments, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while command.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            if 0 < (step := metrics.read_bytes().count(b"\n")) < STEPS:
                readings[step // WINDOW].append(reading(command))
        time.sleep(0.5)
    assert command.returncode == 0
    return readings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        windows = watch(Path(scratch), sys.argv[1:])
    print("medians      MiB   files threads processes")
    for window, rows in sorted(windows.items()):
        medians = "".join(f"{median_low(column):8}" for column in zip(*rows, strict=True))
        print(f"{window * WINDOW + 1:3}-{(window + 1) * WINDOW:<4}{medians}")
