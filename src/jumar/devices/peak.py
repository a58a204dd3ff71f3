"""The most arithmetic that a device can do, which MFU is a share of."""

import re
import time
from functools import cache

import torch

# Dense bfloat16 TFLOPS, by the device's name. Ascend's is the figure that other trainers use, so that MFUs compare.
_KNOWN = {r"910B|910_93": 354.0, r"\b(H100|H200|H800)\b(?!.*(PCIe|NVL))": 989.0, r"\bA[18]00\b": 312.0}
_LONG_ENOUGH_SECONDS = 0.002


def known_tflops(name: str) -> float | None:
    return None if "MIG" in name else next((peak for pattern, peak in _KNOWN.items() if re.search(pattern, name)), None)


@cache
def measured_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The fastest of a few matrix products. They are short, so that one gets through undisturbed."""
    best, synchronize = 0.0, torch.get_device_module(device.type).synchronize
    for size in (256, 512, 1024, 2048, 4096, 8192):
        square, times = torch.full((size, size), 0.5, dtype=dtype, device=device), []
        for _ in range(5):
            synchronize(device)
            began = time.perf_counter()
            square @ square
            synchronize(device)
            times.append(time.perf_counter() - began)
        best = max(best, 2 * size**3 / min(times) / 1e12)
        if min(times) > _LONG_ENOUGH_SECONDS:
            break
    return best
