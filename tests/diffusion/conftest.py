from functools import cache
from pathlib import Path

import pytest

from tests.support.job import Job


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """`pipeline(kind)` is the folder of a tiny t2v or i2v pipeline."""
    from tests.support.wan import save_pipeline

    saved = cache(lambda kind: save_pipeline(tmp_path_factory.mktemp(kind), kind))
    return lambda kind="t2v": saved(kind)


class VideoJob(Job):
    def recipe(self, model=None, data=None, diffusion=None, **fields):
        super().recipe(
            **{"task": "diffusion", "train": {"steps": 1, "batch_size": 2}, "optimizer": {"lr": 0.01}} | fields,
            model={"path": str(self.model)} | (model or {}),
            data={"train": "clips"} | (data or {}),
            diffusion={"sizes": ["48x16", "16x16"], "frames": [5, 9]} | (diffusion or {}),
        )

    def cached(self, run="run"):
        """The tensors of each training clip, with its caption's."""
        from safetensors.torch import load_file

        files = {file.stem: file for file in Path(run, "cache").rglob("*.safetensors")}
        rows = self.lines("clips/train-0.jsonl", run)
        return [load_file(files[row["video"]]) | load_file(files[row["text"]]) for row in rows]


@pytest.fixture
def job(tmp_path, pipeline, capsys, monkeypatch):
    """As everywhere, but on the tiny text-to-video pipeline and a folder `clips`."""
    monkeypatch.chdir(tmp_path)
    return VideoJob(pipeline(), capsys, monkeypatch)
