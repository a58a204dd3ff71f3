import math

import pytest
import torch
from torch.nn.functional import logsigmoid

from jumar.objectives.dpo import Dpo
from jumar.recipe.train import DpoOptions
from jumar.types import Batch
from tests.support import oracle
from tests.support.rig import accumulated, branching_samples, learner_for


def pairs():
    s = branching_samples()
    return [(s[0], s[3]), (s[1], s[6]), (s[4], s[2])]


@pytest.mark.parametrize("options", [{}, {"beta": 0.02, "label_smoothing": 0.2}, {"loss": "ipo", "beta": 0.3}], ids=str)
@pytest.mark.parametrize("train", [{}, {"micro_tokens": 10}, {"micro_tokens": 120, "share_prefixes": False}], ids=str)
def test_loss_gradients_and_metrics_are_a_plain_computations(tiny, options, train):
    folders = {"policy": tiny(), "reference": tiny(seed=1)}
    policy, reference = map(oracle.stock_model, folders.values())

    def gain(sample):
        own, frozen = (oracle.logprobs(model, sample.tokens, sample.trained) for model in (policy, reference))
        return (own.double() - frozen.detach()).sum()  # the difference of two float32 sums would lose two digits

    o = DpoOptions(**options)
    gaps = torch.stack([gain(chosen) - gain(rejected) for chosen, rejected in pairs()])
    sigmoid = -(1 - o.label_smoothing) * logsigmoid(o.beta * gaps) - o.label_smoothing * logsigmoid(-o.beta * gaps)
    loss = (sigmoid if o.loss == "sigmoid" else (gaps - 0.5 / o.beta) ** 2).mean()

    learner, objective, batch = learner_for(tiny(), roles=folders, train=train), Dpo(o), Batch(pairs())
    objective.prepare(batch, learner)
    metrics, gradients = accumulated(learner, batch.units, objective)
    oracle.assert_same_gradients(gradients, oracle.gradients(policy, loss))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["margin"] == pytest.approx(o.beta * gaps.mean().item(), abs=1e-5)
    assert metrics["accuracy"] == pytest.approx((gaps > 0).float().mean().item())


def test_with_adapters_the_reference_is_the_model_without_them(tiny):
    learner, objective = learner_for(tiny(), model={"lora": {"rank": 4}}, optimizer={"lr": 1e-2}), Dpo(DpoOptions())
    losses = [learner.step(Batch(pairs()), objective, step)["loss"] for step in (1, 2, 3)]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[2] < 0.8 * losses[0]
    sample = pairs()[0][0]
    expected = oracle.logprobs(oracle.stock_model(tiny()), sample.tokens, sample.trained).detach()
    assert learner.score("reference", [(sample,)])[0][sample.trained] == pytest.approx(expected, abs=1e-5)
    assert learner.score("policy", [(sample,)])[0][sample.trained] != pytest.approx(expected, abs=1e-2)
