"""Chooses each operator's kernel by trying it. Fused kernels have been known to give wrong numbers with no error."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from jumar.devices.device import Device
from jumar.errors import InputError, JumarError
from jumar.kernels.attention import chain_attention
from jumar.kernels.delta_rule import delta_rule
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.full_attention import full_attention
from jumar.kernels.grouped_matmul import grouped_matmul
from jumar.kernels.matmul import matmul
from jumar.kernels.moe_permute import permute, unpermute
from jumar.kernels.operator import Operator
from jumar.kernels.rms_norm import rms_norm
from jumar.kernels.rotary import rotary
from jumar.kernels.row_sums import moe_sum
from jumar.kernels.swiglu import gate_up, swiglu
from jumar.kernels.trial import Trial
from jumar.kernels.variant_attention import variant_attention
from jumar.recipe.model import KernelOptions

log = logging.getLogger(__name__)

DENSE: tuple[Operator, ...] = (chain_attention, rms_norm, rotary, swiglu, gate_up, matmul)
MOE: tuple[Operator, ...] = (permute, grouped_matmul, unpermute, moe_sum)
EVERY = (*DENSE, *MOE, variant_attention, full_attention, delta_rule)

# Several times what rounding to the type explains.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class KernelChoice:
    operator: str
    fused: bool
    note: str = ""  # why the reference is used
    error: float | None = None  # the fused kernel's, if it ran
    faulty: bool = False
    missing: bool = False  # a package would give it a fused kernel

    def __str__(self) -> str:
        return f"fused, within {self.error:.1e} of the reference" if self.fused else f"reference, since {self.note}"


def select_kernels(
    device: Device, dtype: torch.dtype, options: KernelOptions, sizes: ExampleSizes, operators: Iterable[Operator]
) -> list[KernelChoice]:
    """Switches fused kernels on or off, for this process and kind of device."""
    verdicts = []
    for operator in operators:
        wish = options.wish(operator.name)
        verdict = judge(Trial(operator, device, dtype, sizes), wish)
        if wish == "fused" and not verdict.fused:
            kind = JumarError if verdict.faulty else InputError
            raise kind(f"kernels.{operator.name} is 'fused', but {verdict.note}. Set it to auto.")
        if verdict.faulty or verdict.missing:
            log.warning("%s runs on its slower reference kernel, since %s.", operator.name, verdict.note)
        verdicts.append(verdict)
    return verdicts


def judge(trial: Trial, wish: str) -> KernelChoice:
    """Switches one operator's fused kernel on or off."""
    operator, kind = trial.operator, trial.device.kind
    operator.switched_off.discard(kind)
    if wish == "reference":
        verdict = KernelChoice(operator.name, False, "the recipe asks for it")
    elif kind not in operator.fused:
        verdict = KernelChoice(operator.name, False, f"{kind} has no fused kernel")
    elif lack := operator.fused[kind].lacks():
        verdict = KernelChoice(operator.name, False, f"{lack} is not installed", missing=True)
    elif kind in operator.faults:
        verdict = KernelChoice(operator.name, False, operator.faults[kind], faulty=True)
    elif (kernel := operator.fused_for(*trial.arguments)) is None:
        verdict = KernelChoice(operator.name, False, f"the fused kernel does not support these sizes in {trial.dtype}")
    else:
        verdict = _try(trial, kernel)
    if verdict.faulty:
        operator.faults[kind] = verdict.note
    if not verdict.fused:
        operator.switched_off.add(kind)
        # On an accelerator the reference is made of that device's operators, which can be wrong too.
        if kind != "cpu" and not (error := trial.error(operator.reference)) <= TOLERANCE[trial.dtype]:
            raise JumarError(
                f"Even the reference kernel of {operator.name} is wrong on {trial.device.torch}: it differs from "
                f"the CPU's by {error:.2g}. Check the device and its libraries with `jumar doctor`."
            )
    return verdict


def _try(trial: Trial, kernel: Callable[..., Any]) -> KernelChoice:
    name, limit = trial.operator.name, TOLERANCE[trial.dtype]
    try:
        error = trial.error(kernel)
    except (RuntimeError, AttributeError) as failure:  # The second is an operator that this torch_npu lacks.
        return KernelChoice(name, False, f"the fused kernel failed: {str(failure).strip()[:300]}", faulty=True)
    if error <= limit:
        return KernelChoice(name, True, error=error)
    return KernelChoice(
        name, False, f"the fused kernel is wrong by {error:.2g}, where {limit:g} is allowed", error, True
    )
