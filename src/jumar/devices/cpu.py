import ctypes
import os
import platform
import resource
import sys
from typing import Any

import torch

from jumar.devices import onednn
from jumar.devices.contention import watch_contention
from jumar.devices.device import Device, measured_tflops
from jumar.devices.hardware import machine_memory, usable_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MANAGER_MAX = -1, -3, -8


def _from_c(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


class Cpu(Device):
    kind = "cpu"
    collectives = "gloo"
    default_dtype = torch.float32
    lends_memory = False
    saves_in_background = False  # the writer would take the training's cores, and need a copy of its state

    def __init__(self, index: int = 0) -> None:
        self.torch = torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def activate(self) -> None:
        """Also keeps freed memory for the next step, which would otherwise take a page fault for every 4 KiB of it."""
        super().activate()
        watch_contention(torch.get_num_threads())
        if onednn.is_faster():
            onednn.limit_caches()
        if (mallopt := _from_c("mallopt")) and not any(name.startswith("MALLOC_") for name in os.environ):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # glibc's highest
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
            mallopt(_M_MANAGER_MAX, 1)  # so that the trainer can use what the sampler's thread has freed

    def release_threads(self) -> None:
        """OpenMP keeps a team for each thread. With more of them than cores, it sleeps after every operator."""
        if pause := _from_c("omp_pause_resource_all"):
            pause(1)

    def name(self) -> str:
        return f"{platform.machine()} CPU"

    def peak_tflops(self, dtype: torch.dtype) -> tuple[float, str]:
        """Threads wait for one another, so a product on all of them times the machine's load, not the cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return threads * measured_tflops(self.torch, dtype), "a matrix product on one thread, times the threads"
        finally:
            torch.set_num_threads(threads)

    def take_peak(self) -> int:
        """The process's resident memory, at its highest since the start."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def memory(self) -> int:
        return usable_memory(self.kind, machine_memory(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
