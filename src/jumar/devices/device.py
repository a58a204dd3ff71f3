"""What the rest of Jumar may ask of a device."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import reductions


class Device(ABC):
    kind: str
    collectives: str  # the torch.distributed backend
    default_dtype = torch.bfloat16
    efficient_tokens = 16_384  # a larger micro-batch is no faster
    lends_memory = True  # to another process on the same device

    def __init__(self, index: int = 0) -> None:
        self.torch = torch.device(self.kind, index)

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many of this kind the process can see."""

    @abstractmethod
    def memory(self) -> int:
        """Bytes that this rank may plan with. The same on every start, so that automatic sizes repeat."""

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        torch.get_device_module(self.kind).set_device(self.torch)

    def synchronize(self) -> None:
        """Waits for everything that was queued."""
        torch.get_device_module(self.kind).synchronize(self.torch)

    def release_memory(self) -> None:
        """Hands back what the allocator keeps of freed tensors."""
        getattr(torch.get_device_module(self.kind), "empty_cache", lambda: None)()

    def host_bytes(self, count: int) -> torch.Tensor:
        """Host memory that this device copies to and from quickly."""
        return torch.empty(count, dtype=torch.uint8, pin_memory=self.torch.type != "cpu")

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

    def profiler(self, trace: Path) -> AbstractContextManager[Any]:
        """Records what runs inside it, and writes a Chrome trace."""
        return torch.profiler.profile(on_trace_ready=lambda profile: profile.export_chrome_trace(str(trace)))
