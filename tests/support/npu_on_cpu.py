"""Runs the NPU's kernels on CPU tensors, for tests that need no simulated device."""

import torch

from jumar.devices.cpu import Cpu
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.selection import EVERY
from jumar.kernels.trial import Trial
from tests.support import npu_operators

SIZES = ExampleSizes(tokens=32, keys=64, hidden=32, inner=16, heads=4, key_heads=2, head_size=16, experts=4)


def forget_selection(monkeypatch):
    """Or one test's fallback would let the next pass without its fused kernel."""
    for operator in EVERY:
        monkeypatch.setattr(operator, "switched_off", set())
        monkeypatch.setattr(operator, "faults", {})


def record_calls(monkeypatch):
    """The set gains the name of each NPU operator that is called."""
    called = set()
    for name, kernel in npu_operators.STAND_INS.items():
        monkeypatch.setitem(
            npu_operators.STAND_INS, name, lambda k=kernel, n=name, **given: called.add(n) or k(**given)
        )
    return called


def use_npu_kernels(monkeypatch):
    npu_operators.register()
    for operator in EVERY:
        if "npu" in operator.fused:
            monkeypatch.setitem(operator.fused, "cpu", operator.fused["npu"])
        else:
            monkeypatch.delitem(operator.fused, "cpu", raising=False)
    forget_selection(monkeypatch)


def trial_of(operator, dtype=torch.bfloat16, sizes=SIZES):
    return Trial(operator, Cpu(), dtype, sizes)
