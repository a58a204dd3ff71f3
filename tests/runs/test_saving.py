"""An accelerator's checkpoint is copied, and written while training continues. A CPU's is written where it lies."""

from threading import Event

import torch

from jumar.learner import checkpoint_manager
from jumar.learner.checkpoint import Checkpoint, write_checkpoint
from jumar.learner.checkpoint_manager import CheckpointManager
from jumar.objectives.cross_entropy import CrossEntropy
from tests.support.rig import branching_samples, learner_for


def saver(tiny, folder):
    learner = learner_for(tiny(), optimizer={"lr": 1e-2})
    runner = learner.runners["policy"]

    def train():
        runner.accumulate([tuple(branching_samples()[:1])], CrossEntropy())
        runner.apply(1.0, None)
        return {key: tensor.detach().clone() for key, tensor in learner.state().items()}

    return learner, train, CheckpointManager(folder, runner.backend.mesh, keep=1)


def stored(path):
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    return {key: checkpoint.tensor(key) for key in checkpoint.keys()}  # noqa: SIM118


def test_a_step_during_a_background_save_is_not_in_it(tiny, tmp_path, monkeypatch):
    (learner, train, saves), has_trained = saver(tiny, tmp_path), Event()
    monkeypatch.setattr(saves.mesh.device, "saves_in_background", True)
    monkeypatch.setattr(
        checkpoint_manager, "write_checkpoint", lambda *what: has_trained.wait(60) and write_checkpoint(*what)
    )
    first = train()
    saves.save(1, learner.state(), {}, lambda assets: assets.mkdir())
    second = train()
    saves.poll()
    assert saves.steps() == [] and not any(torch.equal(first[key], second[key]) for key in first)
    has_trained.set()
    saves.wait()
    torch.testing.assert_close(stored(saves.path(1)), first, rtol=0, atol=0)


def test_a_cpu_makes_no_copy_and_waits(tiny, tmp_path, monkeypatch):
    (learner, train, saves), places = saver(tiny, tmp_path), {}

    def noted(folder, part, state, *more):
        places.update({key: tensor.data_ptr() for key, tensor in state.items()})
        write_checkpoint(folder, part, state, *more)

    monkeypatch.setattr(checkpoint_manager, "write_checkpoint", noted)
    first = train()
    saves.save(1, state := learner.state(), {}, lambda assets: assets.mkdir())
    assert saves.steps() == [1] and places == {key: tensor.data_ptr() for key, tensor in state.items()}
    torch.testing.assert_close(stored(saves.path(1)), first, rtol=0, atol=0)
