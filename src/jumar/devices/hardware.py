"""What can be known of a machine's devices without torch."""

import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from jumar.errors import InputError

GIB = 1 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SEEN_OF_NOMINAL = 0.95  # the driver keeps the rest
STAND_INS: dict[str, str] = {}  # torch's device types whose tensors have no values, and the kind that each stands for


@dataclass(frozen=True)
class Hardware:
    name: str
    kind: str
    memory: int  # of one device, as torch reports it; CPU ranks share theirs
    per_machine: int = 8
    host_memory: int = 2048 * GIB


NAMED = {
    "a2": Hardware("a2", "npu", int(60.96 * GIB)),
    "a3": Hardware("a3", "npu", int(61.27 * GIB), per_machine=16),
    "950": Hardware("950", "npu", int(96 * GIB * _SEEN_OF_NOMINAL)),  # the smallest that is sold, a 950DT
    "h100": Hardware("h100", "cuda", int(79.1 * GIB)),
}


def hardware_named(name: str) -> Hardware:
    """One of `NAMED`, this machine's `cpu`, or an accelerator of a size such as `32GB`."""
    if (name := name.strip().lower()) in NAMED:
        return NAMED[name]
    if name == "cpu":
        return Hardware("cpu", "cpu", machine_memory(), 1, machine_memory())
    size = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]{1,3})?) ?(?:g|gb|gib)?", name)
    if not size or not float(size[1]):
        raise InputError(f"--hardware is '{name}'. Choose {', '.join(NAMED)} or cpu, or a device's size, as in 32GB.")
    return Hardware(f"{size[1]} GB", "npu", int(float(size[1]) * GIB * _SEEN_OF_NOMINAL))


def kind_of(device_type: str) -> str:
    return STAND_INS.get(device_type, device_type)


def efficient_tokens(kind: str) -> int:
    """A larger micro-batch is no faster."""
    return 2048 if kind == "cpu" else 16_384


def enough_tokens(kind: str) -> int | None:
    """A CPU's matrix products are at full speed long before its memory is full."""
    return 1280 if kind == "cpu" else None


def chunk_logits(kind: str) -> int:
    """How many the vocabulary head computes at a time. A CPU's stay in its cache."""
    return 1 << (22 if kind_of(kind) == "cpu" else 26)


def kept_logits(kind: str) -> int:
    """How many the vocabulary head keeps for its backward pass, in compute precision."""
    return 8 * chunk_logits(kind)


def usable_memory(kind: str, total: int, ranks_on_host: int = 1) -> int:
    """What a rank may plan with. The rest is for the driver and the allocator; on a CPU, for data and checkpoints."""
    return int(0.6 * total) // ranks_on_host if kind == "cpu" else int(0.9 * total)


def machine_memory() -> int:
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdecimal())])
