import re
import subprocess
import sys
from pathlib import Path

from tests.support import npu_operators

HERE = Path(__file__).parent


def test_the_acceptance_tests_pass_on_a_simulated_npu(tmp_path):
    npu_operators.register()  # Skips without the wheel, or beside a real NPU.
    plugins = ["-p", "tests.support.npu_device", "-p", "no:cacheprovider"]
    # The profiler is not simulated.
    chosen = ["-m", "npu", "-k", "not profiled", HERE / "test_acceptance.py", HERE / "simulated_only.py"]
    command = [sys.executable, "-m", "pytest", "-qs", "--tb=short", f"--basetemp={tmp_path}", *plugins, *chosen]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d+ skipped", done.stdout)
