"""A CPU's decoding step in fixed buffers. The oracle is the stock model."""

import pytest
import torch

from jumar.inference.generation import Generation
from jumar.inference.torch_engine.dense_step import has_dense_step
from jumar.inference.torch_engine.engine import Engine
from tests.rollout.test_sampler import PROMPTS, ROOMY, assert_stock_logprobs, decode, request
from tests.support import oracle
from tests.support.models import save_tiny
from tests.support.rig import learner_for

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def model_of(folder, **options):
    return learner_for(folder, **options).runners["policy"].backend.whole_model()


def finished(engine, count):
    """One ends at each step, so every number of rows from `count` down is met."""
    sequences = [Generation(request(PROMPTS[seed % 4], seed, 2 + seed), decode) for seed in range(count)]
    for sequence in sequences:
        engine.add(sequence)
    while engine.busy:
        engine.step()
    return sequences


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rms_norm_eps": 0.1}),
        ("mistral", {}),
        ("qwen2", {"rope_scaling": YARN}),
        ("qwen3", {}),
    ],
)
def test_logprobs_are_the_stock_models_at_any_number_of_rows(tmp_path, family, config, library):
    model, stock = model_of(save_tiny(tmp_path, family, **config)), oracle.stock_model(tmp_path)
    assert has_dense_step(model, 18)
    for sequence in finished(Engine(model, ROOMY), 18):
        assert_stock_logprobs(stock, sequence.request, sequence.completion())


def test_an_idle_engine_holds_no_view_of_the_weights(tiny):
    model = model_of(tiny())
    finished(engine := Engine(model, ROOMY), 1)
    stock = oracle.stock_model(tiny())
    for block in (model.blocks[-1], stock.model.layers[-1]):  # no cached key depends on it
        block.mlp.up_proj.weight.data = 2 * block.mlp.up_proj.weight.data
    (sequence,) = finished(engine, 1)
    assert_stock_logprobs(stock, sequence.request, sequence.completion())


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3", {}, {"model": {"lora": {}}}),
        ("qwen3_moe", {}, {}),
        ("mistral", {"sliding_window": 4}, {}),
        ("llama", {"hidden_act": "gelu"}, {}),
        ("llama", {"intermediate_size": 50}, {}),
        ("granite", {}, {}),
    ],
)
def test_other_models_run_their_stock_modules(tmp_path, family, config, options):
    assert not has_dense_step(model_of(save_tiny(tmp_path, family, **config), **options), 4)


def test_a_hook_still_sees_every_step(tiny):
    model, rows = model_of(tiny()), []
    model.blocks[0].mlp.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    finished(Engine(model, ROOMY), 3)
    assert rows[1:] == [3, 2, 1]
