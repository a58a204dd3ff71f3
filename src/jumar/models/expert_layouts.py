"""The model holds a layer's experts as two 3-D tensors; files hold them in three ways."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from jumar.models.weight_files import Index, WeightFiles

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Parts:
    """The stored tensors that make up one parameter."""

    names: list[list[str]]  # by expert, or one entry for all; an entry's tensors are joined on the output axis
    shape: tuple[int, ...]  # of each
    per_expert: bool = False

    def read(self, files: WeightFiles, index: Index) -> Tensor:
        if self.per_expert:
            experts, *rest = index or (slice(None),)
            rows = [torch.cat([files.read(name) for name in names])[tuple(rest)] for names in self.names[experts]]
            return torch.stack(rows) if rows else torch.empty(0)
        if len(self.names[0]) == 1:
            return files.read(self.names[0][0], index)
        return torch.cat([files.read(name, index[:1]) for name in self.names[0]], dim=1)[(slice(None), *index[1:])]


def stored_parts(name: str, shape: tuple[int, ...], stored: Container[str]) -> Parts:
    fused = _FUSED.fullmatch(name)
    if not fused or name in stored:
        return Parts([[name]], shape)
    layer, projections = fused[1], _PROJECTIONS[fused[2]]
    experts, rows, columns = shape
    rows //= len(projections)
    if f"{layer}.{projections[0]}" in stored:  # "merged": stacked, with gate and up apart
        return Parts([[f"{layer}.{projection}" for projection in projections]], (experts, rows, columns))
    names = [[f"{layer}.{expert}.{projection}.weight" for projection in projections] for expert in range(experts)]
    return Parts(names, (rows, columns), per_expert=True)


def in_hub_layout(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    fused = _FUSED.fullmatch(name)
    if not fused:
        yield name, tensor
        return
    projections = _PROJECTIONS[fused[2]]
    for expert, weights in enumerate(tensor):
        for projection, part in zip(projections, weights.chunk(len(projections)), strict=True):
            yield f"{fused[1]}.{expert}.{projection}.weight", part
