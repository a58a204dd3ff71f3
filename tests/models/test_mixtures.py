"""Other routers and expert layouts: from the hub's files, through expert parallelism, and back to the hub's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from jumar.models.memory import footprint
from tests.models.test_lora import logprobs, trained
from tests.parallel.test_layout_gradients import assert_stock, sft, stock
from tests.support import oracle
from tests.support.rig import branching_samples

SAMPLES = branching_samples()[:4]
# A tensor of each, as the published files name it.
PUBLISHED = {
    "mixtral": "model.layers.1.block_sparse_moe.experts.3.w3.weight",
    "minimax_m2": "model.layers.1.block_sparse_moe.e_score_correction_bias",
    "deepseek_v3": "model.layers.1.mlp.gate.e_score_correction_bias",
    "glm4_moe": "model.layers.1.mlp.experts.3.up_proj.weight",
    "gpt_oss": "model.layers.1.mlp.experts.gate_up_proj_bias",
    "qwen3_next": "model.layers.1.mlp.experts.3.up_proj.weight",
}
ROWS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]


@pytest.mark.parametrize("family", PUBLISHED)
def test_gradients_under_expert_parallelism(ranks, tiny, family):
    results = ranks(2).run(sft, {"expert": 2}, tiny(family), SAMPLES, {"recompute": True})
    decay = ("A_log", "dt_bias"), 5e-5  # the stock DeltaNet's own are up to 2.5e-5 from those in float64
    assert_stock(results, stock(tiny(family), SAMPLES), [decay])
    assert results[0][0]["expert_load"] >= 1


def test_the_planned_cache_has_room_for_the_largest_heads():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=6, num_key_value_heads=4, global_head_dim=512)
    assert footprint(config, 2).kv_cache == 2 * 6 * (4 * 512) * 2  # keys and values, layers, heads, bytes


@pytest.mark.parametrize("family", PUBLISHED)
def test_an_export_has_the_files_own_names_and_layout(job, tiny, family):
    job.recipe(task="sft", model={"path": str(tiny(family))}, data={"train": job.rows(ROWS)}, train={"steps": 1})
    job.train("optimizer.lr=0", "train.balance_loss=0.1")
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (tiny(family), "run/model"))
    assert PUBLISHED[family] in after and job.lines()[0]["balance_loss"] > 0
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_adapters_on_their_experts_load_in_peft(job, tiny, family):
    trained(job, tiny(family), {"targets": ["self_attn", "experts"]})
    adapted = PeftModel.from_pretrained(oracle.stock_model(tiny(family)), "run/adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "experts" in name and "lora_B" in name)
    torch.testing.assert_close(logprobs(adapted), logprobs(oracle.stock_model("run/model")), atol=2e-5, rtol=0)


def test_gpt_oss_in_mxfp4_is_exported_dequantised(job, tiny):
    base = Path(shutil.copytree(tiny("gpt_oss"), "base"))
    expected, packed = load_file(base / "model.safetensors"), {}
    for name, weight in expected.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = torch.randint(256, (4, weight.shape[2], 1, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            packed[name] = weight.clone()
    expected = {name: weight.clone() for name, weight in expected.items()}
    save_file(packed, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    job.recipe(task="sft", model={"path": "base"}, data={"train": job.rows(ROWS)}, train={"steps": 1})
    job.train("optimizer.lr=0")
    torch.testing.assert_close(oracle.stock_model("run/model").state_dict(), expected, rtol=0, atol=0)
