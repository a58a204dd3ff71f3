"""Runs the self-test, the CUDA tests and the speed benchmark on a GPU machine that has no network.

First, where Jumar is installed, with the GPU machine's `pip list` in a file:
    python benchmarks/on_gpu.py --pack LIST --python-version 3.12
Then carry the checkout over, with its new wheels/ folder. There, each piece takes under ten minutes:
    python benchmarks/on_gpu.py [PIECE ...]
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"
WHEEL_BYTES = 56 << 20  # so that the checkout and the wheels stay under 64 MiB
SECONDS = 540
PIP = [sys.executable, "-m", "pip", "--quiet"]


def pieces(output, device):
    """Each one's arguments for Python, and the modules that it can't run without."""

    def selftest(*names):
        return ["-m", "jumar", "selftest", "--timeout=240", f"--output={output}", *(f"--only={n}" for n in names)]

    def speed(*workloads):
        return ["benchmarks/speed", "--offline", "--pairs=1", f"--device={device}", *workloads]

    return {
        "selftest": (selftest("links", "kernels", "FSDP2", "parallelism", "save"), []),
        "engines": (selftest("weight update"), []),
        "tests": (["-m", "pytest", "-rs", "-m", "cuda", "tests/ascend/test_acceptance.py"], ["pytest"]),
        "speed-stock": (speed("multi-turn", "moe"), []),
        "speed-supervised": (speed("sft", "dpo", "lora"), ["trl"]),
        "speed-rl": (speed("rlvr-fewshot", "rlvr-long", "distill"), ["trl"]),
    }


def needed(name, extra=""):
    """The installed packages that this one needs, directly or not."""
    found, waiting = set(), [(name, extra)]
    while waiting:
        package, extra = waiting.pop()
        for need in map(Requirement, metadata.requires(package) or ()):
            if (not need.marker or need.marker.evaluate({"extra": extra})) and canonicalize_name(
                need.name
            ) not in found:
                found.add(canonicalize_name(need.name))
                waiting += [(need.name, each) for each in need.extras or [""]]
    return found


def pack(listing, python_version):
    """Collects Jumar's wheel and those that the machine lacks, the smallest first."""
    there = {canonicalize_name(line.split()[0].partition("==")[0]) for line in listing.splitlines() if line.strip()}
    if WHEELS.exists():
        sys.exit(f"{WHEELS} exists. Move it away first.")
    subprocess.run([*PIP, "wheel", "--no-deps", f"--wheel-dir={WHEELS}", ROOT], check=True)
    for name in sorted(needed("jumar", "bench") - there):
        options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", f"--dest={WHEELS}"]
        if subprocess.run([*PIP, "download", *options, f"{name}=={metadata.version(name)}"]).returncode:
            print(f"Left out {name}: it has no wheel.")
    total = 0
    for wheel in sorted(WHEELS.iterdir(), key=lambda path: path.stat().st_size):
        total += wheel.stat().st_size
        if total > WHEEL_BYTES:
            print(f"Left out {wheel.name}: there is no room for it.")
            wheel.unlink()


def run(arguments, environment):
    """Returns how it ended."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return f"FAILED, with status {process.returncode}" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return f"FAILED, since it took over {SECONDS} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_pieces(chosen, device, packages):
    if wheels := sorted(WHEELS.glob("*.whl")):
        subprocess.run([*PIP, "install", "--no-index", "--no-deps", f"--target={packages}", *wheels], check=True)
    sys.path.append(packages)
    paths = [str(ROOT / "src"), packages, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    sees = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if device == "cuda" and subprocess.run([sys.executable, "-c", sees]).returncode:
        sys.exit("torch sees no GPU. To try this script without one, add --device cpu.")
    outcomes = {}
    for name, (arguments, modules) in chosen.items():
        if lacking := [module for module in modules if not find_spec(module)]:
            outcomes[name] = f"skipped, since {lacking[0]} is not installed"
        elif name == "tests" and device != "cuda":
            outcomes[name] = "skipped, since they need a GPU"
        else:
            outcomes[name] = run(arguments, environment)
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"{', '.join(pieces('', ''))}; unset, all")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the self-test's files")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--pack", type=Path, metavar="LIST", help="collect the wheels that a machine lacks")
    parser.add_argument("--python-version", default="3.12", help="that machine's")
    options = parser.parse_args()
    if options.pack:
        return pack(options.pack.read_text(), options.python_version)
    known = pieces(options.output.absolute(), options.device)
    if unknown := [name for name in options.pieces if name not in known]:
        parser.error(f"no piece is called {unknown[0]}")
    with tempfile.TemporaryDirectory() as packages:
        return run_pieces({name: known[name] for name in options.pieces or known}, options.device, packages)


if __name__ == "__main__":
    main()
