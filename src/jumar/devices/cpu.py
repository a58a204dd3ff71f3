import ctypes
import os
import platform
import resource
import sys

import torch

from jumar.devices.device import Device
from jumar.devices.hardware import machine_memory, usable_memory


class Cpu(Device):
    kind = "cpu"
    collectives = "gloo"
    default_dtype = torch.float32
    lends_memory = False

    def __init__(self, index: int = 0) -> None:
        self.torch = torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def release_threads(self) -> None:
        """OpenMP keeps a team for each thread. With more of them than cores, it sleeps after every operator."""
        if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
            pause(1)

    def name(self) -> str:
        return f"{platform.machine()} CPU"

    def take_peak(self) -> int:
        """The process's resident memory, at its highest since the start."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def memory(self) -> int:
        return usable_memory(self.kind, machine_memory(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
