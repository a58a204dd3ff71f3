"""What a run folder accepts, and what it refuses."""

import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata
from transformers import AutoModelForCausalLM

from jumar.runs.folder import RunFolder
from tests.support.commands import Command, lines
from tests.support.scenarios import Scenario

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    job = Scenario(tmp_path_factory.mktemp("rules"), tiny(), train={"steps": 2}, optimizer={"schedule": "constant"})
    job.train("run").succeeds()
    return job


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_change_of_meaning_is_refused_by_key_and_changes_nothing(job, tiny):
    (other := job.folder / "other.jsonl").write_text(job.data.read_text().replace("b", "c"))
    before = contents(job.folder / "run")
    for override, words in {
        "optimizer.lr=0.5": "optimizer.lr was 0.01 and is now 0.5",
        "train.batch_size=2": "train.batch_size was 4",
        f"data.train={other}": "data.train has changed",
        f"model.path={tiny(seed=1)}": "has other weights",
        "train.steps=1": "train.steps: ",
    }.items():
        job.train("run", override).fails(2, words)
    assert contents(job.folder / "run") == before


def test_more_steps_and_moved_files_continue_a_finished_run(job, tiny):
    shutil.copytree(job.folder / "run", job.folder / "longer")
    model, data = shutil.copytree(tiny(), job.folder / "moved"), shutil.copy(job.data, job.folder / "moved.jsonl")
    free = [f"model.path={model}", f"data.train={data}", "launch.hang_seconds=99", "train.keep_checkpoints=1"]
    assert "Resuming after step 2" in job.train("longer", "train.steps=4", *free).succeeds().err
    job.train("four", "train.steps=4").succeeds()
    job.assert_identical("longer", "four")
    assert job.saved("longer") == ["step-4"]


def test_a_reward_that_was_edited_is_named_once(tiny, tmp_path):
    job, reward = Scenario(tmp_path, tiny(), "rlvr"), tmp_path / "reward.py"
    job.train("run", "train.steps=1").succeeds()
    reward.write_text(reward.read_text().replace("% 7", "% 5"))
    assert "reward.py:reward has changed since step 1" in job.train("run", "train.steps=2").succeeds().err
    assert "has changed" not in job.train("run", "train.steps=3").succeeds().err


def test_two_runs_cannot_write_one_folder(job):
    with RunFolder(job.folder / "run").claimed("train"):
        job.train("run").fails(2, "Another run is writing", f"process {os.getpid()}")
        job.train("run", "parallel.devices=2").fails(2, "Another run is writing")


def test_a_folder_of_something_else_is_not_taken_over(job):
    (job.folder / "mine/model").mkdir(parents=True)
    job.train("mine").fails(2, "is not a run folder")
    job.train("rows.jsonl/below").fails(2, "Can't write to the output folder")


@pytest.mark.parametrize(("minutes", "saved"), [("0.000000001", ["step-2", "step-3"]), ("600", ["step-3"])])
def test_the_clock_saves_too(job, minutes, saved):
    job.train(f"clock-{minutes}", "train.steps=3", "train.save_every=0", f"train.save_minutes={minutes}").succeeds()
    assert job.saved(f"clock-{minutes}") == saved


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def with_an_object_to_unpickle(index, marker):
    index.state_dict_metadata["policy/updates"] = BytesStorageMetadata()
    return index


def with_a_file_from_elsewhere(index, marker):
    next(iter(index.storage_data.values())).relative_path = "../../step-1/tensors/__0_0.distcp"
    return index


def reseal(checkpoint, **changes):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["crc32"]
    manifest["files"] = {name: zlib.crc32((checkpoint / name).read_bytes()) for name in manifest["files"]}
    manifest |= changes
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "forge",
    [lambda index, marker: RunsCode(marker), with_an_object_to_unpickle, with_a_file_from_elsewhere],
    ids=["code", "object", "file"],
)
def test_a_forged_index_is_refused(job, tmp_path, forge):
    run = shutil.copytree(job.folder / "run", tmp_path / "run")
    index = run / "checkpoints/step-2/tensors/.metadata"
    index.write_bytes(pickle.dumps(forge(pickle.loads(index.read_bytes()), tmp_path / "ran")))
    reseal(run / "checkpoints/step-2")
    Command("export", run, tmp_path / "out").fails(2, ".metadata")
    job.train(run).fails(2, ".metadata")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_and_not_set_aside(job, tmp_path):
    run = shutil.copytree(job.folder / "run", tmp_path / "run")
    reseal(run / "checkpoints/step-2", format=2)
    job.train(run).fails(2, "has format 2", "Upgrade")
    assert job.saved(run) == ["step-1", "step-2"]


def test_a_run_of_format_1_still_exports_and_resumes(tmp_path, monkeypatch):
    """Never write this fixture again: it stands for users' runs. It was saved by two ranks after step 2 of 4."""
    monkeypatch.chdir(folder := shutil.copytree(FORMAT_1, tmp_path / "job"))
    expected = json.loads((folder / "expected.json").read_text())

    Command("export", "run/checkpoints/step-2", "exported").succeeds()
    weights = load_file("exported/model.safetensors")
    assert {name: weight.double().sum().item() for name, weight in weights.items()} == pytest.approx(expected["sums"])
    assert torch.isfinite(AutoModelForCausalLM.from_pretrained("exported")(torch.tensor([[5, 6]])).logits).all()

    assert "Resuming after step 2" in Command("train", "run/recipe.yaml", "parallel.devices=1").succeeds().err
    losses = [line["loss"] for line in lines(folder / "run/metrics.jsonl")]
    assert losses == pytest.approx(expected["losses"], rel=1e-5)
