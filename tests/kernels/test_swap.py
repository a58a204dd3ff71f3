"""Fused operators go into one model, and only where they compute what its own code does."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from jumar.models.fused import gated, use_fused_operators
from tests.support.npu_on_cpu import record_calls, use_npu_kernels

ALL = {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}
SHAPE = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "initializer_range": 0.2}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
CASES = [
    *((family, MOE if "moe" in family else {}, ALL) for family in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")),
    ("llama", {"hidden_act": "gelu"}, ALL - {"npu_swiglu"}),
    ("gemma", {}, {"npu_rotary_mul"}),  # norms scale by 1 + weight
    ("cohere", {}, {"npu_swiglu"}),  # rotates neighbouring channels
    ("phi3", {"partial_rotary_factor": 0.5}, {"npu_rms_norm"}),
]


@pytest.mark.parametrize(("family", "config", "fused"), CASES)
def test_the_outputs_stay_and_another_model_of_the_class_is_untouched(monkeypatch, family, config, fused):
    use_npu_kernels(monkeypatch)
    called = record_calls(monkeypatch)
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | HEADS | config)).eval()
    use_fused_operators(ours := copy.deepcopy(stock))

    tokens = torch.randint(1, 32, (2, 7))
    expected = stock(tokens, use_cache=False).logits
    assert not called
    torch.testing.assert_close(ours(tokens, use_cache=False).logits, expected, atol=1e-5, rtol=1e-4)
    assert called == fused


def test_experts_keep_an_activation_that_is_not_silu():
    assert gated(torch.nn.ReLU(), torch.tensor([[-1.0, 2.0, 3.0, 4.0]])).tolist() == [[0.0, 8.0]]
