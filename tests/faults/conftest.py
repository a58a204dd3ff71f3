import shutil
import subprocess

import pytest
import yaml

from tests.support.scenarios import Scenario

_ENVIRONMENT = """
class Echo:
    def reset(self, seed=None):
        return f"Say {seed % 10}.", {}

    def step(self, action):
        return "", sum(map(ord, action)) % 7 / 6, True, False, {}
"""


class AnyTask(Scenario):
    """Three steps of one task, on a model of its own. `data` and `stored` are the files that it reads."""

    def __init__(self, folder, model, task):
        shutil.copytree(model, folder / "model")
        super().__init__(folder, folder / "model", task if task in ("pretrain", "dpo", "rlvr") else "sft")
        fields = yaml.safe_load(self.recipe.read_text()) | {"task": task}
        fields["train"] |= {"steps": 3, "batch_size": 2, "keep_checkpoints": 3}
        self.stored = next((folder / "model").glob("**/*model.safetensors"))
        if task == "agentic":
            (folder / "echo.py").write_text(_ENVIRONMENT)
            self.data, fields["data"] = None, {"max_length": 128}
            fields["env"] = {"name": f"{folder}/echo.py:Echo", "isolate": False}
            fields["rollout"] = {"group_size": 3, "max_new_tokens": 6, "eval": {"levels": 0}}
        if task == "diffusion":
            from tests.support.wan import save_clips

            self.data = save_clips(folder / "clips", 2) / "1.mp4"
            self.stored = folder / "model/transformer/diffusion_pytorch_model.safetensors"
            fields |= {"data": {"train": str(folder / "clips")}, "diffusion": {"sizes": ["48x16"], "frames": [5]}}
            fields["diffusion"]["cache"] = str(folder / "cache")
        self.recipe.write_text(yaml.safe_dump(fields))

    def files(self, output, pattern):
        found = (self.folder / output).glob(pattern)
        return {str(file.relative_to(self.folder / output)): file.read_bytes() for file in found if file.is_file()}


@pytest.fixture
def job_of(tiny, tmp_path):
    def make(task):
        if task != "diffusion":
            return AnyTask(tmp_path, tiny(), task)
        from tests.support.wan import save_pipeline

        return AnyTask(tmp_path, save_pipeline(tmp_path / "pipeline", "t2v"), task)

    return make


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a file system of its own; None where this user may not mount one."""
    (disk := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True, check=False)
    yield None if mounted.returncode else disk
    if not mounted.returncode:
        subprocess.run(["umount", disk], check=True)
