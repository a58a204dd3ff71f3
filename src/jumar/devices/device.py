"""What the rest of Jumar may ask of a device."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import reductions

from jumar.devices import onednn
from jumar.devices.hardware import STAND_INS, usable_memory
from jumar.recipe.tracking import ProfileOptions

# Dense bfloat16 TFLOPS, by the device's name. Ascend's is the figure that other trainers use, so that MFUs compare.
_KNOWN = {r"910B|910_93": 354.0, r"\b(H100|H200|H800)\b(?!.*(PCIe|NVL))": 989.0, r"\bA[18]00\b": 312.0}
_LONG_ENOUGH_SECONDS = 0.002


class Device(ABC):
    kind: str
    collectives: str  # the torch.distributed backend
    default_dtype = torch.bfloat16
    lends_memory = True  # to another process on the same device
    saves_in_background = True

    def __init__(self, index: int = 0) -> None:
        self.torch = torch.device(self.kind, index)

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many of this kind the process can see."""

    def memory(self) -> int:
        """Bytes that this rank may plan with. The same on every start, so that automatic sizes repeat."""
        properties = torch.get_device_module(self.kind).get_device_properties(self.torch)
        return usable_memory(self.kind, properties.total_memory)

    def name(self) -> str:
        return torch.get_device_module(self.kind).get_device_name(self.torch)

    def peak_tflops(self, dtype: torch.dtype) -> tuple[float, str]:
        """And where the figure comes from."""
        if dtype == torch.bfloat16 and (known := known_tflops(self.name())):
            return known, "the device's name"
        return measured_tflops(self.torch, dtype), "a measured matrix product"

    def take_peak(self) -> int:
        """The most bytes that tensors have held since the last call. It doesn't wait for the device."""
        module = torch.get_device_module(self.kind)
        peak = module.max_memory_allocated(self.torch)
        module.reset_peak_memory_stats(self.torch)
        return peak

    def used_memory(self) -> int:
        """Bytes that all processes hold of an accelerator. 0 for a CPU."""
        free, total = getattr(torch.get_device_module(self.kind), "mem_get_info", lambda _: (0, 0))(self.torch)
        return total - free

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        torch.get_device_module(self.kind).set_device(self.torch)

    def synchronize(self) -> None:
        """Waits for everything that was queued."""
        torch.get_device_module(self.kind).synchronize(self.torch)

    def release_threads(self) -> None:
        """Says that another thread will compute for a while."""
        return

    def release_memory(self) -> None:
        """Hands back what the allocator keeps of freed tensors."""
        getattr(torch.get_device_module(self.kind), "empty_cache", lambda: None)()

    def host_bytes(self, count: int) -> torch.Tensor:
        """Host memory that this device copies to and from quickly."""
        return torch.empty(count, dtype=torch.uint8, pin_memory=self.torch.type != "cpu")

    def lendable(self) -> AbstractContextManager[None]:
        """A tensor that is made inside this can be lent."""
        return nullcontext()

    def lend(self, tensor: torch.Tensor) -> Any:
        """A handle for one other process to `borrow` with. The tensor must be kept until that is done with it."""
        self.synchronize()
        return reductions.reduce_tensor(tensor)  # looked up now, since torch_npu replaces it

    def borrow(self, handle: Any) -> torch.Tensor:
        rebuild, arguments = handle
        # The lender may know the device by another number.
        return rebuild(*arguments[:6], self.torch.index, *arguments[7:])

    def be_deterministic(self) -> None:
        torch.use_deterministic_algorithms(True, warn_only=True)

    def dtype(self, name: str) -> torch.dtype:
        return self.default_dtype if name == "auto" else getattr(torch, name)

    def dtype_name(self, name: str) -> str:
        return str(self.dtype(name)).removeprefix("torch.")

    def profiler(self, trace: Path, options: ProfileOptions) -> AbstractContextManager[Any]:
        """Records what runs inside it, and writes a Chrome trace."""
        return torch.profiler.profile(
            on_trace_ready=lambda profile: profile.export_chrome_trace(str(trace)), **recorded_details(options)
        )


def read_sizes(sizes: torch.Tensor, expected: Callable[[], list[Any]]) -> list[Any]:
    """Waits for sizes that depend on routing. A trace has no values, and goes on with those of even routing."""
    found = sizes.tolist()
    return expected() if sizes.device.type in STAND_INS else found


def even_split(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def recorded_details(options: ProfileOptions) -> dict[str, Any]:
    """torch's profiler and torch_npu's name these alike."""
    return {"profile_memory": options.memory, "record_shapes": options.shapes, "with_stack": options.stacks}


def known_tflops(name: str) -> float | None:
    return None if "MIG" in name else next((peak for pattern, peak in _KNOWN.items() if re.search(pattern, name)), None)


@cache
def measured_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The fastest of a few matrix products. They are short, so that one gets through undisturbed."""
    best, synchronize = 0.0, torch.get_device_module(device.type).synchronize
    uses_onednn = device.type == "cpu" and dtype == torch.float32 and onednn.is_faster()
    multiply = onednn.product if uses_onednn else torch.mm
    for size in (256, 512, 1024, 2048, 4096, 8192):
        square, times = torch.full((size, size), 0.5, dtype=dtype, device=device), []
        for _ in range(5):
            synchronize(device)
            began = time.perf_counter()
            multiply(square, square)
            synchronize(device)
            times.append(time.perf_counter() - began)
        best = max(best, 2 * size**3 / min(times) / 1e12)
        if min(times) > _LONG_ENOUGH_SECONDS:
            break
    return best
