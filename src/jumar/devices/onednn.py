"""oneDNN's float32 product, for the CPUs on which torch's own is slow.

torch multiplies with MKL, which uses AVX-512 only on Intel's CPUs. oneDNN comes with torch, and uses it on any.
"""

import os
from pathlib import Path

import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")


def is_faster() -> bool:
    """Judged from the CPU's kind, never from a timing, so that a machine's numbers repeat."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (has_both and has_avx512 and _CPU_INFO.exists()):
        return False
    with _CPU_INFO.open("rb") as info:  # reading every core's entry is slow on a large machine
        return b"GenuineIntel" not in info.read(256)


def limit_caches() -> None:
    """Before the first product. Each pass has new shapes, and the usual 1,024 entries would hold up to 1 GB."""
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):  # torch's, and oneDNN's own
        os.environ.setdefault(name, "48")  # a shape takes two entries


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with no gradient. It reads a matrix `right` in either order of its axes, but with no gaps."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")
