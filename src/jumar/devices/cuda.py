import torch

from jumar.devices.device import Device
from jumar.devices.hardware import usable_memory


class Cuda(Device):
    kind = "cuda"
    collectives = "nccl"

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def memory(self) -> int:
        return usable_memory(self.kind, torch.cuda.get_device_properties(self.torch).total_memory)
