import importlib
import importlib.util

import torch

from jumar.devices.device import Device


class Ascend(Device):
    kind = "npu"
    collectives = "hccl"

    @classmethod
    def count(cls) -> int:
        if importlib.util.find_spec("torch_npu") is None:
            return 0
        npu = importlib.import_module("torch_npu").npu
        return npu.device_count() if npu.is_available() else 0

    def memory(self) -> int:
        return int(0.9 * torch.get_device_module("npu").get_device_properties(self.torch).total_memory)
