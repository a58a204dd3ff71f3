"""The real client libraries, kept off the network."""

import inspect
from pathlib import Path

import pytest


@pytest.fixture
def pretraining(job):
    job.recipe(task="pretrain", data={"train": job.rows([{"text": "abc"}])}, train={"steps": 2})
    return job


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_tracker_gets_the_metrics_and_a_resumed_run_keeps_its_id(pretraining, monkeypatch, tmp_path, name):
    pytest.importorskip(name)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}
    for variable, value in (offline | {"HOME": str(tmp_path), "WANDB_CONSOLE": "off"}).items():
        monkeypatch.setenv(variable, value)
    printed = [pretraining.train(f"tracking.to=[{name}]", f"train.steps={steps}") for steps in (2, 3)]
    assert "no metrics" not in "".join(printed) and "no more metrics" not in "".join(printed)
    records = [file for file in Path("run", name).rglob(f"*.{name}") if "latest-run" not in file.parts]
    assert records and all(b"computed_tokens" in file.read_bytes() for file in records)
    assert {file.stem.removeprefix("run-") for file in records} == {Path("run/.tracker-id").read_text()}


def test_a_tracker_that_fails_does_not_stop_the_run(pretraining, monkeypatch):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    assert pretraining.train("tracking.to=[tensorboard]").count("tensorboard failed") == 1
    assert len(pretraining.lines()) == 2


def test_a_model_is_asked_of_modelscope_by_its_own_signature(pretraining, monkeypatch):
    modelscope = pytest.importorskip("modelscope")
    signature, asked = inspect.signature(modelscope.snapshot_download), []

    def download(*args, **kwargs):
        asked.append(signature.bind(*args, **kwargs).arguments["model_id"])
        return str(pretraining.model)

    monkeypatch.setattr(modelscope, "snapshot_download", download)
    pretraining.train("model={path: Some/Model, hub: modelscope}")
    assert set(asked) == {"Some/Model"}


def test_with_local_files_nothing_touches_the_network(pretraining, monkeypatch):
    attempts = []
    for call in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(call, lambda *args, **_: attempts.append(args) or 1 / 0)
    pretraining.train("tracking.to=[tensorboard]")
    assert not attempts
