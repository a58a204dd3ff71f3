from functools import partial

import torch
from torch import Tensor, nn

from jumar.learner.backends.backend import Backend
from jumar.models.blueprint import Blueprint
from jumar.models.decoder import Decoder
from jumar.parallel.mesh import Mesh
from jumar.recipe.train import OptimizerOptions


class Replicated(Backend):
    """The whole model on the device. In bfloat16, each pass's gradient is added to a float32 master's."""

    def __init__(self, blueprint: Blueprint, mesh: Mesh, dtype: torch.dtype, options: OptimizerOptions) -> None:
        self.model = blueprint.load(mesh.device.torch, dtype)
        self._trained = {name: p for name, p in self.model.stock_parameters().items() if p.requires_grad}
        masters: dict[str, Tensor] = dict(self._trained)
        if dtype != torch.float32:
            for name, parameter in self._trained.items():
                masters[name] = nn.Parameter(blueprint.read(name).to(mesh.device.torch, torch.float32))
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, masters[name]))
        super().__init__(masters, options)

    def finish_gradients(self) -> float:
        gradients = []
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        return squared_norm(gradients).sqrt().item()

    def whole_model(self) -> Decoder:
        return self.model

    @torch.no_grad()
    def _masters_changed(self) -> None:
        for name, parameter in self._trained.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])


def squared_norm(tensors: list[Tensor]) -> Tensor:
    # Row by row first: a CPU's float32 norm of a whole large tensor is off in the fourth digit.
    return torch.stack([torch.linalg.vector_norm(tensor, dim=-1).square().sum() for tensor in tensors]).sum()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
