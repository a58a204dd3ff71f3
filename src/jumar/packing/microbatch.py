"""One forward pass's samples, as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jumar.kernels.chains import group_chains
from jumar.packing.tree import build_tree
from jumar.types import Sample, Unit


class MicroBatch:
    """A prefix tree and its targets: the trained tokens, sample after sample.

    Objectives see targets only, so whatever stands at an untrained position can't reach a loss.
    """

    def __init__(self, units: Sequence[Unit], share: bool, device: torch.device) -> None:
        self.device = device
        self.samples = [sample for unit in units for sample in unit]
        self.tree = tree = build_tree([sample.tokens for sample in self.samples], share)
        self.tokens = self._tensor(tree.tokens.astype(np.int64))
        self.positions = self._tensor(tree.positions)
        self.chains = group_chains(tree.chain_lengths, tree.chain_paths, device)

        # A target is predicted at its parent, which need not be the row before it, and may have other children.
        parents = [path[:-1][sample.trained[1:]] for sample, path in zip(self.samples, tree.paths, strict=True)]
        loss_rows, target_rows = np.unique(np.concatenate(parents), return_inverse=True)
        self.loss_rows = self._tensor(loss_rows)
        self.target_rows = self._tensor(target_rows)  # into loss_rows
        self.target_tokens = self._tensor(np.concatenate([s.tokens[s.trained] for s in self.samples]).astype(np.int64))
        self.target_counts = [len(rows) for rows in parents]
        self.target_sample = self._tensor(np.repeat(np.arange(len(parents)), self.target_counts))

    @classmethod
    def filler(cls, device: torch.device) -> "MicroBatch":
        """For a rank with no work, which must still join the others' collectives."""
        return cls([(Sample(np.zeros(2, np.int32), np.array([False, True])),)], False, device)

    def __len__(self) -> int:
        return len(self.tree)

    def column(self, name: str) -> Tensor:
        return self._tensor(np.concatenate([sample.columns[name][sample.trained] for sample in self.samples]))

    def sum_by_sample(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.samples)).index_add(0, self.target_sample, values)

    def mean_by_sample(self, values: Tensor) -> Tensor:
        return self.sum_by_sample(values) / self._tensor(np.maximum(self.target_counts, 1).astype(np.float32))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)
