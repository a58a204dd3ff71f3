"""A user's loss function, from the recipe's `objective` key."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from jumar.errors import InputError, did_you_mean
from jumar.usercode import load_reference


class OwnLoss:
    """It sees one sample or pair at a time, so that no layout can change its result."""

    def __init__(self, reference: str, offered: Sequence[str]) -> None:
        self._reference, self._function = reference, load_reference(reference)
        if not inspect.isfunction(self._function):
            raise InputError(f"objective: {reference} must be a function.")
        parameters = inspect.signature(self._function).parameters
        self._wanted = [name for name, own in parameters.items() if name in offered or own.default is own.empty]
        if unknown := [name for name in self._wanted if name not in offered]:
            advice = did_you_mean(unknown[0], offered)
            raise InputError(f"objective: {reference} asks for '{unknown[0]}', which this task doesn't have. {advice}")

    def __call__(self, sizes: Sequence[int], **values: Tensor) -> Tensor:
        """Each of `values` is cut into runs of `sizes`. The result has a loss for each entry."""
        runs = zip(*(tensor.split(list(sizes)) for tensor in values.values()), strict=True)
        return torch.cat([self._of(dict(zip(values, run, strict=True))) for run in runs])

    def _of(self, values: dict[str, Tensor]) -> Tensor:
        first = next(iter(values.values()))
        if not len(first):
            return first
        loss = self._function(**{name: values[name] for name in self._wanted})
        if not isinstance(loss, Tensor) or loss.shape != first.shape:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"objective: {self._reference} returned {found}. It must return a tensor of its arguments' shape, "
                f"here {list(first.shape)}; Jumar sums and divides."
            )
        if first.requires_grad and not loss.requires_grad:
            raise InputError(f"objective: the result of {self._reference} has no gradient, so nothing could be learnt.")
        return loss
