"""Several ranks give the result of one."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.commands import Fault, lines, stop_command
from tests.support.scenarios import SAMPLING, STEP, Scenario

STOP = Fault(STEP, stop_command, call=2)


@pytest.mark.parametrize(
    ("family", "task", "blocks", "layouts"),
    [
        ("qwen3", "sft", {}, [[], [], []]),
        ("qwen3_moe", "sft", {}, [["parallel.expert=2"], [], ["parallel.expert=2", "parallel.sequence=2"]]),
        ("qwen3", "pretrain", {"data": {"streaming": True, "max_length": 48}}, [[], [], ["parallel.backend=ddp"]]),
    ],
    ids=["dense", "experts", "streamed"],
)
def test_a_run_saved_on_two_ranks_resumes_on_one_and_on_four(tiny, tmp_path, family, task, blocks, layouts):
    job, (of_two, of_one, of_four) = Scenario(tmp_path, tiny(family), task, rows=24, **blocks), layouts
    job.train("unbroken").succeeds()
    job.train("one", "parallel.devices=2", *of_two, faults=[STOP]).fails(1, "Step 2 is saved")
    assert len(list(tmp_path.glob("one/checkpoints/step-2/tensors/*.distcp"))) == 2
    shutil.copytree(tmp_path / "one", tmp_path / "four")
    for output, layout in (("one", of_one), ("four", ["parallel.devices=4", *of_four])):
        assert job.train(output, *layout).succeeds().err.count("Resuming after step 2") == 1
        job.assert_close(output, "unbroken")


def test_a_batch_of_eight_on_three_ranks_and_a_tied_head_stays_tied(tiny, tmp_path):
    job = Scenario(tmp_path, tiny("llama"), rows=9, train={"steps": None, "epochs": 2, "batch_size": 8})
    job.train("one").succeeds()
    said = job.train("three", "parallel.devices=3").succeeds()
    job.assert_close("three", "one")
    assert said.out.count("step 1/4") == said.err.count("3 x cpu") == 1
    assert "[Gloo]" not in said.out + said.err

    assert "lm_head.weight" not in job.weights("three")
    one, three = (AutoModelForCausalLM.from_pretrained(tmp_path / run / "model") for run in ("one", "three"))
    assert three.lm_head.weight.data_ptr() == three.model.embed_tokens.weight.data_ptr()
    tokens = torch.arange(5, 25)[None]
    torch.testing.assert_close(three(tokens).logits, one(tokens).logits, rtol=0, atol=1e-3)


def samples(job, output, step):
    return [(line["tokens"], line["reward"]) for line in lines(job.folder / output / f"rollouts/step-{step}.jsonl")]


def test_rlvr_on_two_ranks_samples_what_one_does_and_repeats_exactly(tiny, tmp_path):
    # An epoch is a batch of three groups and a batch of one, which leaves the second rank idle.
    blocks = {"train": {"steps": None, "epochs": 2, "batch_size": 3}, "data": {"eval": str(tmp_path / "rows.jsonl")}}
    job = Scenario(tmp_path, tiny(), "rlvr", rows=4, **blocks)
    job.train("one").succeeds()
    job.train("two", "parallel.devices=2", faults=[Fault(SAMPLING, int, rank=1)]).succeeds()
    job.assert_close("two", "one")
    assert [len(samples(job, "two", step)) for step in (1, 2)] == [9, 3]
    assert all(samples(job, "two", step) == samples(job, "one", step) for step in (1, 2, 3, 4))
    assert max(line["logprob_gap"] for line in job.metrics("two")) < 1e-4

    job.train("again", "parallel.devices=2", faults=[STOP]).fails(1, "Step 2 is saved")
    job.train("again", "parallel.devices=2").succeeds()
    job.assert_identical("again", "two")


def test_episodes_of_several_turns_are_played_across_ranks(tiny, tmp_path):
    job = Scenario(tmp_path, tiny(), "rlvr", train={"steps": 1, "batch_size": 2})
    agentic = ["task=agentic", "env={name: frozen_lake, max_turns: 2}", "data.max_length=2048", "rollout.eval.levels=2"]
    job.train("one", *agentic).succeeds()
    job.train("two", *agentic, "parallel.devices=2", faults=[Fault(SAMPLING, int, rank=1)]).succeeds()
    assert samples(job, "two", 1) == samples(job, "one", 1)
