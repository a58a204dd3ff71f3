"""Times processes on one machine in short turns, since a shared machine's speed can halve within a minute."""

import os
import signal
import socket
import subprocess
import sys
from select import select
from time import perf_counter

_CHANNEL = "BENCHMARK_CHANNEL"


def between_steps():
    """A timed process calls this before its first step, and after each."""
    os.write(channel := int(os.environ[_CHANNEL]), b".")
    os.read(channel, 1)


class Timed:
    def __init__(self, cleanup, arguments, log):
        self.seconds = []  # for which it ran in each step
        self.channel, theirs = socket.socketpair()
        environment = os.environ | {_CHANNEL: str(theirs.fileno()), "HF_HUB_DISABLE_TELEMETRY": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *arguments], stdout=log, stderr=log, env=environment, pass_fds=[theirs.fileno()]
            )
        cleanup.enter_context(self.channel)
        cleanup.callback(self.process.kill)

    def take_turn(self, seconds):
        """Returns whether its step has ended."""
        began = perf_counter()
        self.process.send_signal(signal.SIGCONT)
        has_ended = select([self.channel], [], [], seconds)[0]
        self.process.send_signal(signal.SIGSTOP)
        self.seconds[-1] += perf_counter() - began
        return bool(has_ended)


def run_steps(runs, steps, turns_a_step=40):
    """Each one's turn is in proportion to its last step, so that all finish a step at about the same time."""
    runs = [run for run in runs if run.channel.recv(1)]
    for step in range(steps):
        turns = {run: run.seconds[-1] / turns_a_step if step and len(runs) > 1 else None for run in runs}
        for run in runs:
            run.process.send_signal(signal.SIGSTOP)
            run.seconds.append(0.0)
            run.channel.send(b".")
        while turns:
            turns = {run: seconds for run, seconds in turns.items() if not run.take_turn(seconds)}
        runs = [run for run in runs if run.channel.recv(1)]  # one that has failed gives nothing
    for run in runs:
        run.channel.send(b".")
        run.process.send_signal(signal.SIGCONT)
        run.process.wait()
