"""The whole model on every device: one device alone, or plain data parallelism."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from jumar.kernels.linear import running_gradient, sum_gradients_in_place
from jumar.learner.backends.backend import Backend
from jumar.models.network import Scores

_BUCKET_BYTES = 1 << 26


class Replicated(Backend):
    """In bfloat16, each pass's gradient is added to a float32 master's.

    Ranks add their gradients once an update. torch's DDP wrapper would add them in bfloat16.
    """

    def _load(self) -> dict[str, Tensor]:
        device = self.mesh.device.torch
        self.model = self.loader.load(device, self.dtype)
        self._trained = {name: p for name, p in self.model.stock_parameters().items() if p.requires_grad}
        masters: dict[str, Tensor] = dict(self._trained)
        if self.dtype != self.master_dtype:
            for name, parameter in self._trained.items():
                masters[name] = nn.Parameter(self.loader.read(name).to(device, torch.float32))
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, masters[name]))
        else:
            for parameter in self._trained.values():
                sum_gradients_in_place(parameter)
        return masters

    def forward(self, micro: Any, **options: Any) -> Scores:
        # Made later, gradients would lie among the activations, and a CPU's heap could not reuse the gaps.
        if torch.is_grad_enabled() and self.mesh.device.kind == "cpu":
            for master in self.masters.values():
                running_gradient(master)
        return super().forward(micro, **options)

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self.model.stock_parameters().items())

    def whole_model(self) -> Any:
        return self.model

    def _gradients(self) -> dict[str, Tensor | None]:
        gradients = [torch.zeros_like(m) if m.grad is None else m.grad for m in self.masters.values()]
        if self.mesh.cpu_group.size > 1:
            for bucket in _buckets(gradients):
                _add_over_ranks(bucket)
        return dict(zip(self.masters, gradients, strict=True))

    @torch.no_grad()
    def _masters_changed(self) -> None:
        for name, parameter in self._trained.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])


def _buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes > room:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(tensor)
        room -= tensor.nbytes
    return buckets


def _add_over_ranks(tensors: list[Tensor]) -> None:
    if len(tensors) == 1:
        dist.all_reduce(tensors[0])
        return
    dist.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
    for tensor, summed in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(summed.view_as(tensor))


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
