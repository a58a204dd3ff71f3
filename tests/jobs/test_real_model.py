"""SmolLM2-135M-Instruct, with its own tokenizer and template."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


@pytest.mark.hub
def test_a_step_of_the_quick_start_samples_the_stock_models_logprobs(job):
    files = [f"data.train={ROOT / 'recipes/quickstart/train.jsonl'}", "data.eval=null", "output=run", "device=cpu"]
    sizes = ["train.steps=1", "train.batch_size=1", "rollout.group_size=3", "rollout.temperature=1.3"]
    job.command("rollout", ROOT / "recipes/quickstart.yaml", *files, *sizes)
    model = oracle.stock_model(MODEL).requires_grad_(False)
    for line in job.lines("rollouts/step-1.jsonl"):
        expected = oracle.logprobs(model, line["tokens"], line["sampled"], 1.3)
        assert np.compress(line["sampled"], line["logprobs"]) == pytest.approx(expected, abs=1e-4)
