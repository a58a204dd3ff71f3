"""The quick start's steps beside one busy process, against the same steps alone: `python benchmarks/speed/busy.py`."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from turns import Timed, between_steps, run_steps

STEPS = 8  # the first is left out
CASES = "alone", "busy", "alone, always spinning", "busy, always spinning"


def train(case, output):
    if "spinning" in case:
        os.environ["GOMP_SPINCOUNT"] = "300000"  # OpenMP's own default
    import jumar
    from jumar.trainer import loop

    def timed(*arguments):
        between_steps()
        for step in loop.run_steps(*arguments):
            yield step
            between_steps()
            if step.number == STEPS:
                sys.exit()

    os.chdir(Path(__file__).parents[2])
    with patch("jumar.trainer.train.run_steps", timed):
        jumar.train("recipes/quickstart.yaml", {"output": output, "data.eval": None, "train.eval_every": 0})


class BesideAnother(Timed):
    def __init__(self, cleanup, arguments, log):
        super().__init__(cleanup, arguments, log)
        self.other = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        cleanup.callback(self.other.kill)
        self.other.send_signal(signal.SIGSTOP)

    def take_turn(self, seconds):
        self.other.send_signal(signal.SIGCONT)
        has_ended = super().take_turn(seconds)
        self.other.send_signal(signal.SIGSTOP)
        return has_ended


def main():
    with ExitStack() as cleanup:
        runs = {}
        for case in CASES:
            arguments = [__file__, case, cleanup.enter_context(tempfile.TemporaryDirectory())]
            runs[case] = (BesideAnother if "busy" in case else Timed)(cleanup, arguments, subprocess.DEVNULL)
        run_steps(runs.values(), STEPS, turns_a_step=4)  # long enough for the scheduler to settle
    if any(run.process.returncode != 0 for run in runs.values()):
        sys.exit("A run failed. Try `make demo`.")
    for case, run in runs.items():
        own, alone = (fmean(each.seconds[1:]) for each in (run, runs["alone"]))
        print(f"{case}: {own:.2f} s a step, {own / alone:.2f} times as long as alone")


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
