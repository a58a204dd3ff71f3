"""A step's speed and memory, as metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from jumar.jobs.task import RunContext
from jumar.learner.meter import Meter
from jumar.types import Metrics


class Gauges:
    def __init__(self, context: RunContext, meter: Meter) -> None:
        recipe, self._mesh, self._meter = context.recipe, context.mesh, meter
        device, peers = context.mesh.device, context.mesh.peers
        self._between: Metrics = {}
        given, dtype = recipe.profile.peak_tflops, device.dtype(recipe.model.dtype)
        self.peak_tflops, self.peak_source = peers.from_first(
            lambda: (given, "the recipe") if given else device.peak_tflops(dtype)
        )

    @contextmanager
    def between_steps(self, name: str) -> Iterator[None]:
        """Its time is logged with the next step, whose line is the first that is not yet written."""
        began = perf_counter()
        yield
        self._between[f"between/{name}"] = perf_counter() - began

    def read(self, metrics: Metrics) -> Metrics:
        """Collective. The phases are this rank's; arithmetic is all ranks', and memory the fullest one's."""
        seconds, phases = metrics["seconds"], dict[str, float](self._meter.seconds)
        phases["other"] = max(seconds - sum(time for name, time in phases.items() if name != "other"), 0.0)
        flops, memory = zip(*self._mesh.peers.gather((self._meter.flops, self._mesh.device.take_peak())), strict=True)
        # Sampling's arithmetic is not counted, and so neither is its time.
        tflops = sum(flops) / len(flops) / 1e12 / (seconds - phases.get("sample", 0.0))
        between, self._between = self._between, {}
        return {
            "tokens_per_second": metrics["tokens"] / seconds,
            "tflops": tflops,
            "mfu": tflops / self.peak_tflops,
            "peak_memory_gib": max(memory) / 2**30,
            **{f"time/{name}": time for name, time in phases.items()},
            **between,
        }
