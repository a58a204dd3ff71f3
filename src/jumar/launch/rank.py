"""The life of one rank's process."""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from jumar.devices.device import Device
from jumar.devices.pick import pick_device
from jumar.errors import JumarError
from jumar.jobs.critic import serve_critic
from jumar.jobs.site import Site
from jumar.jobs.train import train
from jumar.launch.agreement import check_agreement
from jumar.launch.nodes import connect, interface_towards
from jumar.launch.place import Place
from jumar.launch.verdict import Verdict
from jumar.launch.work import Work
from jumar.parallel.bridge import Bridge
from jumar.parallel.group import check_collective, join_group
from jumar.parallel.mesh import build_mesh
from jumar.parallel.peers import FailedElsewhere
from jumar.recipe.recipe import Recipe
from jumar.runs.log import show_log
from jumar.runs.pulse import Pulse
from jumar.runs.signals import StopRequest
from jumar.types import Alone, Peers

_BEAT_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Assignment:
    recipe: Recipe
    place: Place
    rank: int
    attempt: int
    meeting: Path  # a private folder, where the ranks of a one-node job meet
    environment: dict[str, str]
    site: Site
    work: Work | None = None  # in place of training

    @property
    def device_index(self) -> int:
        if not self.place.master:
            return self.site.placement.ranks[self.rank]
        return self.place.first_device + self.rank - self.place.own_ranks.start


def open_device(recipe: Recipe, index: int) -> Device:
    device = pick_device(recipe.device, index)
    if recipe.train.deterministic:
        device.be_deterministic()
    return device


def run_process(assignment: Assignment, launcher: Connection, launcher_id: int) -> NoReturn:
    _tie_to(launcher_id)
    show_log()
    if assignment.rank:
        logging.getLogger("transformers").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    # The launcher repeats its signal until a beat confirms it. A late one must not kill a rank that has already saved.
    pulse, sending = Pulse(StopRequest(lasting=True)), threading.Lock()

    def tell(report: Any) -> None:
        try:
            with sending:
                launcher.send(report)
        except OSError:
            os._exit(1)

    def beat() -> None:
        while True:
            tell(pulse.reading())
            time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, name="pulse", daemon=True).start()
    outcome = _outcome(assignment, pulse)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if outcome:
        tell(outcome)
    # The launcher ends it. Leaving now would break the others' connections, and bury the cause under their errors.
    while True:
        signal.pause()


def _outcome(assignment: Assignment, pulse: Pulse) -> Verdict | None:
    """None where the failure is another rank's to report."""
    try:
        _train(assignment, pulse)
    except FailedElsewhere:
        return None
    except JumarError as error:
        return Verdict(error.exit_status, str(error))
    except BaseException as error:
        headline = "".join(traceback.format_exception_only(error)).strip().splitlines()[0]
        return Verdict(1, f"{headline}\n\n{''.join(traceback.format_exception(error)).rstrip()}", crash=True)
    return Verdict(0)


def _train(assignment: Assignment, pulse: Pulse) -> None:
    recipe = assignment.recipe
    with pulse.patient():
        _set_environment(assignment)
        device = open_device(recipe, assignment.device_index)
        peers, bridge = _join(assignment, device)
        if assignment.place.nodes > 1:
            check_agreement(recipe, device, bridge.peers if bridge else peers, assignment.device_index == 0)
    if peers.size > 1:
        check_collective(device, peers, assignment.rank - peers.rank)
    with pulse.patient():
        mesh = build_mesh(device, peers, recipe.parallel, bridge)
    if bridge and bridge.is_critic:
        serve_critic(recipe, mesh, pulse)
    else:
        (assignment.work or train)(recipe, mesh, assignment.environment, pulse, assignment.site)


def _join(assignment: Assignment, device: Device) -> tuple[Peers, Bridge | None]:
    """The trainer's ranks form one world, and any that the critic has form another."""
    place, rank = assignment.place, assignment.rank
    if place.size == 1:
        return Alone(), None
    file = str(assignment.meeting / "store")
    store = connect(place, f"ranks/{assignment.attempt}") if place.master else dist.FileStore(file, place.size)
    if not (critics := len(assignment.site.placement.critics)):
        return join_group(device, store, rank, place.size), None
    bridge = Bridge(store, rank, place.size, trainers := place.size - critics)
    side, first, size = ("critic", trainers, critics) if bridge.is_critic else ("trainer", 0, trainers)
    return join_group(device, dist.PrefixStore(side, store), rank - first, size) if size > 1 else Alone(), bridge


def _set_environment(assignment: Assignment) -> None:
    place = assignment.place
    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(assignment.rank), str(place.size)
    os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"] = str(assignment.device_index), str(place.ranks_on_host)
    if interface := interface_towards(place.master):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not place.master:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(torch.get_num_threads() // place.ranks_on_host, 1)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


def _tie_to(launcher_id: int) -> None:
    """Takes signals from the launcher, not from its terminal, and dies with it."""
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":  # elsewhere, the next beat finds the launcher gone
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher_id:
        os._exit(1)
    faulthandler.enable(2, all_threads=False)
