from typing import Generic, TypeVar

import torch

K = TypeVar("K")


class Operator(Generic[K]):
    """A computation with a reference kernel that runs anywhere, and fused ones by device kind."""

    def __init__(self, name: str, reference: K, **fused: K) -> None:
        self.name = name
        self.reference = reference
        self.fused = fused

    def kernel_for(self, tensor: torch.Tensor) -> K:
        return self.fused.get(tensor.device.type, self.reference)
