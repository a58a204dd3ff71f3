"""The start-up comparison, with faults planted in the stand-ins for the NPU's operators."""

import pytest
import torch
from transformers import AutoConfig

from jumar.devices.cpu import Cpu
from jumar.errors import InputError, JumarError
from jumar.kernels.selection import DENSE, EVERY, MOE, select_kernels
from jumar.kernels.swiglu import swiglu
from jumar.models.fused import choose_kernels
from jumar.recipe.model import KernelOptions
from tests.support.npu_on_cpu import SIZES, trial_of, use_npu_kernels
from tests.support.npu_operators import STAND_INS

OPERATORS = {operator.name: operator for operator in DENSE + MOE if "npu" in operator.fused}


@pytest.fixture(autouse=True)
def npu_kernels(monkeypatch):
    use_npu_kernels(monkeypatch)


def replaced(dtype=torch.bfloat16, device=None, **options):
    verdicts = select_kernels(device or Cpu(), dtype, KernelOptions(**options), SIZES, OPERATORS.values())
    return {verdict.operator for verdict in verdicts if not verdict.fused}


def switched_off():
    return {operator.name for operator in EVERY if operator.switched_off and "npu" in operator.fused}


def plant(monkeypatch, name, inputs=None, outputs=lambda result: result):
    right = STAND_INS[name]
    monkeypatch.setitem(STAND_INS, name, lambda **given: outputs(right(**given | (inputs(given) if inputs else {}))))


def test_right_kernels_are_kept_quietly_and_no_random_number_is_drawn(caplog):
    state = torch.get_rng_state()
    assert replaced() == set()
    assert not caplog.records
    assert torch.equal(torch.get_rng_state(), state)


def fail(result):
    raise RuntimeError("aclnnSwiGlu not in libopapi.so")


def zero_last_row(x):
    return torch.cat([x[:-1], 0 * x[-1:]])


def swapped_rows(given):
    return {"self": given["self"].roll(SIZES.tokens, 0)} if given["dim"] == 0 else {}


FAULTS = {
    "a plain average": ("attention", "npu_fusion_attention", lambda given: {"query": 0 * given["query"]}),
    "top-left mask": ("attention", "npu_fusion_attention", lambda given: {"sparse_mode": 2}),
    "mask ignored": ("attention", "npu_fusion_attention", lambda given: {"atten_mask": None}),
    "default scale in backward": ("attention", "npu_fusion_attention_grad", lambda given: {"scale_value": 1.0}),
    "epsilon ignored": ("rms_norm", "npu_rms_norm", lambda given: {"epsilon": 1e-6}),
    "weight's gradient doubled": (
        "rms_norm",
        "npu_rms_norm",
        lambda g: {"gamma": 2 * g["gamma"] - g["gamma"].detach()},
    ),
    "turns the other way": ("rotary", "npu_rotary_mul", lambda given: {"r2": -given["r2"]}),
    "halves swapped": ("swiglu", "npu_swiglu", lambda given: {"self": given["self"].roll(SIZES.inner, -1)}),
    "halves of the rows swapped": ("gate_up", "npu_swiglu", swapped_rows),
    "one row lost": ("swiglu", "npu_swiglu", None, zero_last_row),
    "not a number": ("swiglu", "npu_swiglu", None, lambda result: result + torch.nan),
    "absent": ("swiglu", "npu_swiglu", None, fail),
    "places inverted": ("moe_permute", "npu_moe_token_permute", None, lambda result: (result[0], result[1].argsort())),
    "weights swapped": ("moe_unpermute", "npu_moe_token_unpermute", lambda given: {"probs": given["probs"].flip(1)}),
    "idle expert not zeroed": (
        "grouped_matmul",
        "npu_grouped_matmul",
        None,
        lambda y: [y[0].masked_fill(y[0] == 0, 9)],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_replaced_loudly(monkeypatch, caplog, fault):
    name, *how = FAULTS[fault]
    plant(monkeypatch, *how)
    names = [name, "gate_up"] if fault in ("one row lost", "not a number", "absent") else [name]  # one NPU operator
    assert replaced() == set(names)
    assert [warning.partition(" runs on its slower reference kernel")[0] for warning in caplog.messages] == names
    assert trial_of(OPERATORS[name]).error(OPERATORS[name]) < 0.02


@pytest.mark.parametrize("fault", [lambda given: {"query": 0 * given["query"]}, lambda given: {"scale": 1.0}])
def test_a_vision_model_starts_by_replacing_a_wrong_tower_attention(monkeypatch, caplog, fault):
    """The operator is wrong only with no mask, so the language model's attention passes."""
    plant(monkeypatch, "npu_fusion_attention", lambda given: {} if given["atten_mask"] is not None else fault(given))
    text = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tower = {"hidden_size": 32, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_vl", text_config=text | {"head_dim": 16}, vision_config=tower)
    choose_kernels(config, Cpu(), torch.bfloat16, KernelOptions())
    assert switched_off() == {"full_attention"}
    [warning] = caplog.messages
    assert warning.startswith("full_attention runs on its slower reference kernel")


def test_attention_is_tried_at_the_head_size_of_each_kind_of_layer(monkeypatch, caplog):
    plant(monkeypatch, "npu_fusion_attention", lambda given: {"scale": 1.0} if given["query"].shape[2] == 32 else {})
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 6, "head_dim": 16, "global_head_dim": 32}
    choose_kernels(AutoConfig.for_model("gemma4_text", **sizes), Cpu(), torch.bfloat16, KernelOptions())
    assert switched_off() == {"attention"}
    assert caplog.messages[0].startswith("attention runs on its slower reference kernel")


def test_a_kernel_that_was_wrong_for_one_model_stays_off_when_another_is_loaded():
    with pytest.MonkeyPatch.context() as first_model:
        plant(first_model, "npu_swiglu", outputs=zero_last_row)
        replaced()
    assert replaced() == {"swiglu", "gate_up"}


def test_the_recipe_overrides_each_operator(caplog):
    assert set(KernelOptions.model_fields) == {"default", *(operator.name for operator in EVERY)}
    assert replaced(rotary="reference") == {"rotary"}
    assert replaced(default="reference", swiglu="auto", rotary="fused") == set(OPERATORS) - {"swiglu", "rotary"}
    assert not caplog.records


def test_asking_for_a_fused_kernel_that_cannot_be_used_stops_the_run(monkeypatch):
    with pytest.raises(InputError, match=r"kernels\.moe_permute.*float32"):
        replaced(torch.float32, moe_permute="fused")
    plant(monkeypatch, "npu_swiglu", outputs=zero_last_row)
    with pytest.raises(JumarError, match=r"kernels\.swiglu.*wrong by"):
        replaced(swiglu="fused")


def test_a_device_on_which_even_the_reference_is_wrong_stops_the_run(monkeypatch):
    right, device = swiglu.reference, Cpu()
    device.kind = "faulty"
    monkeypatch.setattr(swiglu, "reference", lambda x: right(x) * (1 if x.dtype == torch.float32 else 1.1))
    with pytest.raises(JumarError, match="Even the reference kernel of swiglu"):
        replaced(device=device)
