"""What `rollout.max_staleness` gains where environments are slow.

    python benchmarks/overlap.py

A small random model plays an environment whose turns take a second, and a few of them four. Each setting has the
sampler in a process of its own. The first step, which starts that process, is left out.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.models import save_tiny

STEPS = 13
ENVIRONMENT = """
import asyncio

class Slow:
    def reset(self, seed):
        self.seconds = 4 if seed % 8 == 0 else 1
        return "Begin"

    async def step(self, reply):
        await asyncio.sleep(self.seconds)
        return "Go on", len(reply.encode()) / 10, False, {}
"""
RECIPE = """
task: agentic
device: cpu
model: {path: model}
env: {name: slow.py:Slow, max_turns: 2}
placement: {sampler: [1]}
rollout: {group_size: 4, max_new_tokens: 8, eval: {levels: 0}}
train: {batch_size: 4}
tracking: {to: []}
"""


def measure(folder, staleness):
    settings = [f"rollout.max_staleness={staleness}", f"output=run-{staleness}", f"train.steps={STEPS}"]
    command = [sys.executable, "-m", "jumar", "train", "recipe.yaml", *settings]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in (folder / f"run-{staleness}/metrics.jsonl").read_text().splitlines()[1:]]
    return fmean(line["seconds"] for line in lines), fmean(line.get("staleness", 0) for line in lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        save_tiny((folder := Path(name)) / "model")
        (folder / "slow.py").write_text(ENVIRONMENT)
        (folder / "recipe.yaml").write_text(RECIPE)
        results = {staleness: measure(folder, staleness) for staleness in (0, 1, 2)}
    print("max_staleness  seconds a step  speed  mean age of a token")
    for staleness, (seconds, age) in results.items():
        print(f"{staleness:13}  {seconds:14.2f}  {results[0][0] / seconds:4.1f}x  {age:19.2f}")
