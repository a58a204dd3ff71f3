"""Under every layout, each parameter's gradient is the stock model's, in one process and a sample at a time."""

import shutil
from functools import cache
from itertools import product

import pytest
import torch

from jumar.objectives.cross_entropy import CrossEntropy
from tests.support import oracle
from tests.support.layouts import BACKENDS, FULLY_SHARDED, MIXED, OFFLOADED, layout, learner_on
from tests.support.rig import accumulated, branching_samples, learner_for, sample_of

SAMPLES = branching_samples()

DENSE = [
    *(layout(2, sequence=s, replicas=r) for s, r in [(2, 1), (1, 2), (2, 2)]),
    *(layout(4, sequence=s, replicas=r) for s, r in product((1, 2, 4), (1, 2))),  # 4 is above the 2 KV heads
    layout(4, backend="fsdp1", sequence=2, replicas=2),
    layout(2, backend="fsdp1", replicas=2),
    layout(2, backend="ddp", sequence=2),
    layout(2, backend="deepspeed", sequence=2),
]
EXPERT = [
    *(layout(2, sequence=s, expert=2) for s in (1, 2)),
    *(layout(4, sequence=s, expert=e, replicas=r) for s in (1, 2, 4) for e, r in [(2, 1), (4, 1), (2, 2)]),
    layout(4, sequence=2, replicas=2),
    layout(2, expert=2, offload=True),
]


def sft(parallel, folder, samples=SAMPLES, train=None, **blocks):
    learner = learner_on(parallel, folder, train={"micro_tokens": 64} | (train or {}), **blocks)
    return accumulated(learner, [(sample,) for sample in samples], CrossEntropy())


def stock(folder, samples=SAMPLES, dtype=torch.float32):
    model = oracle.stock_model(folder, dtype)
    loss = oracle.cross_entropy(model, samples)
    return loss.item(), oracle.gradients(model, loss)


stock_once = cache(stock)


def assert_stock(results, expected, by_suffix=()):
    loss, gradients = expected
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()
    for metrics, actual in results:
        oracle.assert_same_gradients(actual, gradients, by_suffix=by_suffix)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-6)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
        assert metrics == results[0][0]


@pytest.mark.parametrize("size, parallel", BACKENDS + DENSE)
def test_dense(ranks, tiny, size, parallel):
    assert_stock(ranks(size).run(sft, parallel, tiny()), stock_once(tiny()))


@pytest.mark.parametrize("size, parallel", [*FULLY_SHARDED, layout(2, sequence=2)])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_the_other_dense_families(ranks, tiny, family, size, parallel):
    assert_stock(ranks(size).run(sft, parallel, tiny(family)), stock_once(tiny(family)))


@pytest.mark.parametrize("size, parallel", [*FULLY_SHARDED[1:], layout(2, sequence=2)])
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_oss", "deepseek_v3"])
def test_windows_caps_sinks_and_buffers(ranks, tiny, family, size, parallel):
    loss, gradients = stock_once(tiny(family))
    for metrics, actual in ranks(size).run(sft, parallel, tiny(family), train={"recompute": True}):
        oracle.assert_same_gradients(actual, gradients, 3e-5)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize("family", ["olmo3", "seed_oss", "phi3"])
def test_other_decoders_are_sharded(ranks, tiny, family):
    for _, actual in ranks(2).run(sft, {}, tiny(family)):
        oracle.assert_same_gradients(actual, stock_once(tiny(family))[1], 3e-5)


@pytest.mark.parametrize("size, parallel", BACKENDS + EXPERT)
def test_mixture_of_experts(ranks, tiny, size, parallel):
    assert_stock(ranks(size).run(sft, parallel, tiny("qwen3_moe")), stock_once(tiny("qwen3_moe")))


@pytest.mark.parametrize("size, parallel", [*FULLY_SHARDED, MIXED])
def test_recomputed_and_offloaded_activations_with_a_tied_head(ranks, tiny, size, parallel):
    folder = tiny("qwen3_moe", tie_word_embeddings=True)
    assert_stock(ranks(size).run(sft, parallel, folder, train={"offload_activations": True}), stock_once(folder))


@pytest.mark.parametrize("size, parallel", [MIXED])
def test_bfloat16_is_as_close_as_the_stock_model_in_bfloat16(ranks, tiny, size, parallel):
    folder = tiny("qwen3_moe", num_experts=2)  # each token takes both, so no rounding can flip a choice
    exact, rough = stock_once(folder)[1], stock_once(folder, dtype=torch.bfloat16)[1]
    stock_error = max((rough[name] - gradient).norm() / gradient.norm() for name, gradient in exact.items())
    _, actual = ranks(size).run(sft, parallel, folder, model={"dtype": "bfloat16"})[0]
    oracle.assert_same_gradients(actual, exact, tolerance=1.5 * stock_error)
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}


@pytest.mark.parametrize("size, parallel", [*BACKENDS, *OFFLOADED[1:]])
def test_bfloat16_gradients_are_added_in_float32(ranks, tiny, size, parallel):
    # The passes are the same on one device, which adds in float32. A sum in bfloat16 would be off by 3e-3.
    blocks = {"samples": SAMPLES[:4], "model": {"dtype": "bfloat16"}, "train": {"micro_tokens": 1}}
    oracle.assert_same_gradients(ranks(size).run(sft, parallel, tiny(), **blocks)[0][1], sft({}, tiny(), **blocks)[1])


@pytest.mark.parametrize("size, parallel", [*BACKENDS, layout(2, expert=2)])
@pytest.mark.parametrize("count", [1, 3])
def test_a_rank_with_no_sample_in_the_step_or_in_its_last_pass(ranks, tiny, size, parallel, count):
    folder, samples = tiny("qwen3_moe"), SAMPLES[:count]
    results = ranks(size).run(sft, parallel, folder, samples, {"micro_tokens": 1})
    assert_stock(results, stock(folder, samples))


@pytest.mark.parametrize(
    "size, parallel", [layout(3), layout(3, backend="fsdp1"), layout(3, backend="deepspeed"), layout(3, backend="ddp")]
)
def test_three_ranks_which_divide_neither_the_batch_nor_the_weights(ranks, tiny, size, parallel):
    assert_stock(ranks(size).run(sft, parallel, tiny("qwen3_moe")), stock_once(tiny("qwen3_moe")))


def test_experts_that_no_axis_divides_evenly(ranks, tiny):
    folder = tiny("qwen3_moe", num_experts=6, hidden_size=33, moe_intermediate_size=7)
    assert_stock(ranks(4).run(sft, {"expert": 2}, folder), stock(folder))


@pytest.mark.parametrize("sequence, prompt, response", [(2, 30, 3), (4, 1, 2)])
def test_slices_with_no_target_or_only_padding(ranks, tiny, sequence, prompt, response):
    samples = [sample_of(range(3, 3 + prompt), range(100, 100 + response))]
    assert_stock(ranks(sequence).run(sft, {"sequence": sequence}, tiny(), samples), stock(tiny(), samples))


def test_kv_heads_that_neither_divide_the_ranks_nor_are_divided_by_them(ranks, tiny):
    folder = tiny(num_attention_heads=6, num_key_value_heads=3)
    assert_stock(ranks(2).run(sft, {"sequence": 2}, folder), stock(folder))


@pytest.fixture(scope="module")
def one_busy_expert(tiny, tmp_path_factory):
    """Every token keeps a positive first channel, by which each router picks expert 0."""
    folder = tmp_path_factory.mktemp("busy") / "model"
    shutil.copytree(tiny("qwen3_moe", num_experts_per_tok=1), folder)
    model = oracle.stock_model(folder).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 0.5
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.experts.down_proj[:, 0] = 0
        layer.mlp.gate.weight.mul_(0.02)[0, 0] = 1
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("size, parallel", [*FULLY_SHARDED, layout(2, expert=2), layout(4, expert=2)])
def test_every_token_goes_to_one_expert(ranks, one_busy_expert, size, parallel):
    results = ranks(size).run(sft, parallel, one_busy_expert)
    assert_stock(results, stock_once(one_busy_expert))
    assert (results[0][0]["expert_load"], results[0][0]["unused_experts"]) == (4, 0.75)


def stock_routing(model, sample):
    """The routers' probabilities, [layers, tokens, experts]."""
    found, gates = [], [layer.mlp.gate for layer in model.model.layers]
    hooks = [gate.register_forward_pre_hook(lambda gate, x: found.append(x[0] @ gate.weight.T)) for gate in gates]
    oracle.distributions(model, sample.tokens)
    for hook in hooks:
        hook.remove()
    return torch.stack(found).softmax(-1)


@cache
def stock_balanced(folder, weight):
    model = oracle.stock_model(folder)
    balance, load = 0, 0
    for sample in SAMPLES:
        probabilities = stock_routing(model, sample)
        chosen = torch.nn.functional.one_hot(probabilities.topk(2).indices, 4).sum(2).float()
        balance += 4 * (chosen.mean((0, 1)) * probabilities.mean((0, 1))).sum() / len(SAMPLES)
        load += chosen.sum(1)
    loss = oracle.cross_entropy(model, SAMPLES)
    busiest = (load.amax(1) / load.mean(1)).mean().item()
    return (loss.item(), oracle.gradients(model, loss + weight * balance)), balance.item(), busiest


@pytest.mark.parametrize("size, parallel", [layout(1), *FULLY_SHARDED, layout(2, sequence=2, expert=2)])
@pytest.mark.parametrize("train", [{"recompute": True}, {"share_prefixes": False, "micro_tokens": 4096}])
def test_the_balance_loss_is_each_samples_own_and_is_logged_apart(ranks, tiny, size, parallel, train):
    arguments = parallel, tiny("qwen3_moe"), SAMPLES, train | {"balance_loss": 0.5}
    results = ranks(size).run(sft, *arguments) if size > 1 else [sft(*arguments)]
    expected, balance, busiest = stock_balanced(tiny("qwen3_moe"), 0.5)
    assert_stock(results, expected)
    assert results[0][0]["balance_loss"] == pytest.approx(balance, rel=1e-6)
    assert results[0][0]["expert_load"] == pytest.approx(busiest, rel=1e-6)


def test_offloading_moves_the_blocks_inputs_and_no_weight(tiny, monkeypatch):
    moved = []

    def spy(*_):
        return torch.autograd.graph.saved_tensors_hooks(lambda x: moved.append(x.shape) or x, lambda x: x)

    monkeypatch.setattr("jumar.models.network.save_on_cpu", spy)
    accumulated(learner_for(tiny(), train={"offload_activations": True}), [(SAMPLES[0],)], CrossEntropy())
    assert [shape for shape in moved if shape.numel()] == [(1, len(SAMPLES[0]), 32)] * 2
