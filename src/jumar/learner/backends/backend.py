from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jumar.learner.optimizer import MOMENTS, adamw
from jumar.models.decoder import Decoder, Scores
from jumar.packing.microbatch import MicroBatch
from jumar.recipe.train import OptimizerOptions

State = dict[str, Tensor]


class Backend(ABC):
    """One model on this rank. Gradients are summed over ranks, never averaged: the loss is already divided."""

    model: Decoder

    def __init__(self, masters: dict[str, Tensor], options: OptimizerOptions) -> None:
        self.masters = masters  # the float32 weights that are trained, by their stock names
        self.optimizer = adamw(masters, options) if masters else None

    def forward(self, micro: MicroBatch, **options: Any) -> Scores:
        return self.model(micro, **options)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    @abstractmethod
    def finish_gradients(self) -> float:
        """Gives every master its whole gradient, zero if it had none, and returns their L2 norm."""

    def step(self, lr_factor: float, clip_factor: float) -> None:
        assert self.optimizer
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
            if clip_factor < 1:
                torch._foreach_mul_([parameter.grad for parameter in group["params"]], clip_factor)
        self.optimizer.step()
        self._masters_changed()

    def drop_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def state(self) -> State:
        """What a checkpoint holds. Names and whole shapes are the same under every layout."""
        assert self.optimizer
        state = {}
        for name, master in self.masters.items():
            state[f"weight/{name}"] = master.detach()
            state |= {f"{moment}/{name}": self.optimizer.state[master][moment] for moment in MOMENTS}
        return state | {"updates": next(iter(self.optimizer.state.values()))["step"].clone()}

    def restore(self, fill: Callable[[State], None]) -> None:
        assert self.optimizer
        fill(state := self.state())
        for entry in self.optimizer.state.values():
            entry["step"].copy_(state["updates"])
        self._masters_changed()

    def resident_bytes(self) -> int:
        """What this rank holds of weights, gradients and optimiser state."""
        weights = {*self.model.parameters(), *self.masters.values()}
        return sum(tensor.nbytes for tensor in weights) + 3 * sum(master.nbytes for master in self.masters.values())

    @abstractmethod
    def whole_model(self) -> Decoder:
        """The current weights, unsharded, for the built-in sampler."""

    def _masters_changed(self) -> None:
        return
