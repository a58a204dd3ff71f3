import os
import platform
import resource
import sys
from pathlib import Path

import psutil
import torch

from jumar.devices.device import Device

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Cpu(Device):
    kind = "cpu"
    collectives = "gloo"
    default_dtype = torch.float32
    efficient_tokens = 2048
    lends_memory = False

    def __init__(self, index: int = 0) -> None:
        self.torch = torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def name(self) -> str:
        return f"{platform.machine()} CPU"

    def take_peak(self) -> int:
        """The process's resident memory, at its highest since the start."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def memory(self) -> int:
        texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
        total = min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdecimal())])
        # The rest is for the system, the data and staged checkpoints.
        return int(0.6 * total) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
