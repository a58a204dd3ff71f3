"""One trainer on one workload, in a process of its own. The result goes to `result.json` in the scratch folder."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from turns import between_steps
from workloads import WORKLOADS, Workload

from jumar.devices.device import Device, measured_tflops
from jumar.devices.pick import pick_device


@dataclass
class Job:
    workload: Workload
    settings: dict
    model: str
    teacher: str | None
    data: Path
    scratch: Path
    steps: int
    device: Device

    def between_steps(self):
        self.device.synchronize()
        between_steps()

    def rows(self):
        return [json.loads(line) for line in (self.data / self.workload.rows).read_text().splitlines()]


def matmul_rate(device):
    """FLOP/s of a large product, at best, by the faster of the machine's libraries."""
    measured_tflops.cache_clear()  # a run measures one thread
    return 1e12 * measured_tflops(device.torch, device.default_dtype)


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    device, paths = pick_device(asked["device"]), (Path(asked["data"]), Path(asked["scratch"]))
    models = asked["model"], asked["teacher"]
    job = Job(WORKLOADS[asked["workload"]], asked["settings"], *models, *paths, asked["steps"], device)
    result = import_module(f"with_{asked['trainer']}").run(job) or {}
    result["peak"] = max(result.get("peak", 0), device.take_peak())
    (job.scratch / "result.json").write_text(json.dumps(result | {"rate": matmul_rate(device)}))
