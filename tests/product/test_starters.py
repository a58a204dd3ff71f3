import zipfile
from pathlib import Path

import pytest
from hatchling.build import build_wheel

from jumar.errors import missing_extra
from jumar.recipe.load import load_recipe
from jumar.runs.resume import settings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", [path.parent.name for path in sorted(ROOT.glob("src/jumar/starters/*/recipe.yaml"))])
def test_a_starter_trains_from_any_folder(job, monkeypatch, name):
    (folder := Path("my #1: 作业")).mkdir()
    monkeypatch.chdir(folder)
    assert f"jumar train {name}/recipe.yaml" in job.command("init", name)
    monkeypatch.chdir(name)
    job.command(
        "train", "recipe.yaml", f"model.path={job.model}", "device=cpu", "train.steps=1", "rollout.group_size=2"
    )
    assert len(job.lines(run=f"runs/{name}")) == 1
    assert job.evaluation(1, run=f"runs/{name}")


def test_the_quick_start_is_the_demo(job):
    job.command("init", "quickstart")
    ours, demo = (load_recipe(path) for path in (Path("quickstart/recipe.yaml"), ROOT / "recipes/quickstart.yaml"))
    assert settings(ours, ["data.*.path"]) == settings(demo, ["data.*.path"])


def test_init_overwrites_nothing_and_knows_its_names(job):
    Path("sft").mkdir()
    Path("sft/train.jsonl").write_text("mine")
    assert "already exists" in job.command("init", "sft", status=2)
    assert [file.read_text() for file in Path("sft").iterdir()] == ["mine"]
    assert "Did you mean 'quickstart'?" in job.command("init", "quikstart", status=2)


def test_the_wheel_has_every_file_of_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    packed = set(zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).namelist())
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {str(path.relative_to(ROOT / "src")) for path in files} <= packed


def test_a_missing_extra_names_its_packages():
    assert "Run: pip install 'wandb>=0.19'" in str(missing_extra("It", "wandb"))
