"""One model type of each kind, through the trainer, the sampler, sharding, weight sync and export."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from jumar.errors import InputError
from jumar.inference.start import current_weights
from jumar.inference.weight_sync.buckets import buckets, unpacked
from jumar.models.metadata import ModelMetadata
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.recipe.model import ModelOptions
from tests.learner.test_gradients import UNITS, expected
from tests.rollout.test_sampler import assert_stock_logprobs, mixed_requests, sample
from tests.support import oracle
from tests.support.models import GENERIC_FAMILIES, HYBRID_FAMILIES, VOCABULARY
from tests.support.rig import accumulated, learner_for

KINDS = GENERIC_FAMILIES + HYBRID_FAMILIES
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def assert_stock_gradients(actual, folder):
    """The stock DeltaNet's own rounding reaches 1e-4 in the gradients of its decay, which are tiny."""
    decay = ("A_log", "dt_bias", "in_proj_a.weight"), 1e-3
    oracle.assert_same_gradients(actual, expected(folder)[1], 3e-5, [decay])


@pytest.mark.parametrize("family", KINDS)
def test_the_gradients_and_the_samplers_logprobs_are_the_stock_models(tiny, family):
    folder = tiny(family)
    learner = learner_for(folder, train={"micro_tokens": 130, "recompute": True})
    assert_stock_gradients(accumulated(learner, UNITS, CrossEntropy())[1], folder)
    requests, stock = mixed_requests(temperature=0.7), oracle.stock_model(folder)
    for asked, answer in zip(requests, sample(folder, requests), strict=True):
        assert_stock_logprobs(stock, asked, answer)


def test_a_routers_bias_is_sent_to_engines_unrounded(tiny):
    policy = learner_for(tiny("deepseek_v3"), model={"dtype": "bfloat16"}).runners["policy"].backend
    sent = list(buckets(current_weights(policy), 10_000))
    assert {flat.dtype for _, flat in sent} == {torch.bfloat16}
    received = dict(entry for bucket in sent for entry in unpacked(*bucket))
    assert torch.equal(received[BIAS], load_file(tiny("deepseek_v3") / "model.safetensors")[BIAS])


def test_a_routers_bias_that_is_a_frozen_parameter_is_not_rounded_either(tiny):
    folder = tiny("ernie4_5_moe")
    stored = {name: bias for name, bias in load_file(folder / "model.safetensors").items() if "correction" in name}
    model = learner_for(folder, model={"dtype": "bfloat16"}).runners["policy"].backend.model
    [held] = [bias for name, bias in model.lm.state_dict().items() if "correction" in name]
    assert torch.equal(held, *stored.values())


def test_a_model_that_rotates_in_float32_trains_in_bfloat16(tiny):
    learner = learner_for(tiny("olmo3"), model={"dtype": "bfloat16"})
    metrics, _ = accumulated(learner, UNITS, CrossEntropy())
    assert metrics["loss"] == pytest.approx(expected(tiny("olmo3"))[0], rel=1e-2)


def test_a_changed_config_keeps_the_mtp_layer_in_the_export(job, tiny, tmp_path):
    base = shutil.copytree(tiny("deepseek_v3"), tmp_path / "base")
    mtp = {"model.layers.2.eh_proj.weight": torch.randn(32, 64), "model.layers.2.enorm.weight": torch.randn(32)}
    save_file(load_file(base / "model.safetensors") | mtp, base / "model.safetensors")
    model = {"path": str(base), "config": {"rms_norm_eps": 1e-5}}
    job.recipe(task="sft", model=model, data={"train": job.rows([{"prompt": "ab", "completion": "cd"}])})
    job.train()
    exported = load_file("run/model/model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in mtp}, mtp, atol=0, rtol=0)


def test_a_run_exports_a_routers_bias_unrounded(job, tiny):
    model = {"path": str(tiny("deepseek_v3")), "export_dtype": "bfloat16"}
    job.recipe(task="sft", model=model, data={"train": job.rows([{"prompt": "ab", "completion": "cd"}])})
    assert "does not use" not in job.train()
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model["path"], "run/model"))
    assert before.keys() == after.keys()
    assert torch.equal(before[BIAS], after[BIAS])


def test_gpt2_loads_from_files_with_no_prefix_as_the_hub_has_them(tiny, tmp_path, caplog):
    tensors = load_file(tiny("gpt2") / "model.safetensors")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((tiny("gpt2") / "config.json").read_bytes())
    np.testing.assert_array_equal(*(learner_for(f).score("policy", UNITS[:1]) for f in (tmp_path, tiny("gpt2"))))
    assert "does not use" not in caplog.text


def test_learned_positions_bound_the_pieces_of_a_document(job, tiny):
    rows = job.rows([{"text": "ab cd " * 200}])
    job.recipe(task="pretrain", model={"path": str(tiny("gpt2"))}, data={"train": rows}, train={"steps": 1})
    job.train("train.batch_size=1")
    assert job.lines()[0]["tokens"] == 512
    assert "has positions for 512 tokens" in job.train("data.max_length=513", "output=longer", status=2)


def test_a_token_beyond_the_vocabulary_is_accepted_only_if_no_chat_has_it(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3_text"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<spare{n}>" for n in range(len(tokenizer), VOCABULARY + 1)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert len(ModelMetadata.load(folder, ModelOptions(path="m")).tokenizer) == VOCABULARY + 1
    with pytest.raises(InputError, match=f"the tokenizer has {VOCABULARY + 1} tokens"):
        ModelMetadata.load(folder, ModelOptions(path="m", chat_template=f"{{{{ '<spare{VOCABULARY}>' }}}}"))
