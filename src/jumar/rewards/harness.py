"""Runs inside the sandbox: loads a solution, then runs assertions against it or calls it.

A script that imports nothing of Jumar. It prints the job's one-time token only after the last test, so a solution
that exits early, or prints what success might look like, has not passed.
"""

import ast
import builtins
import json
import os
import sys
import types
from pathlib import Path
from typing import Any

# Solutions in the style of LeetCode take these for granted.
PRELUDE = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from bisect import *; from collections import *; from functools import *; from heapq import *
from itertools import *; from math import *; from typing import *
from collections import Counter, OrderedDict
from builtins import pow
"""


def main() -> None:
    job = json.load(sys.stdin)
    report = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.setrecursionlimit(10_000)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    names = vars(solution)
    for source in (PRELUDE, job["solution"]):
        exec(compile(source, "solution.py", "exec"), names)  # noqa: S102
    results = []
    if "calls" in job:
        results = [json.dumps(_find(names, job["function"])(*arguments), default=_plain) for arguments in job["calls"]]
    for test in job.get("tests", []):
        (_run_with_pytest if test["pytest"] else _run)(test, names)
    report.write(json.dumps({"token": job["token"], "results": results}))
    report.flush()
    os._exit(0)  # no waiting for the solution's threads


def _find(names: dict[str, Any], function: str) -> Any:
    if hasattr(names.get("Solution"), function):
        return getattr(names["Solution"](), function)
    return names[function]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _run(test: dict[str, Any], names: dict[str, Any]) -> None:
    exec(compile(_guarded(test["code"]), "tests.py", "exec"), names)  # noqa: S102


def _run_with_pytest(test: dict[str, Any], names: dict[str, Any]) -> None:
    import pytest

    class Tally:
        unpassed = -1

        def pytest_collection_finish(self, session: Any) -> None:
            self.unpassed = len(session.items) or -1

        def pytest_runtest_logreport(self, report: Any) -> None:
            self.unpassed -= report.when == "call" and report.passed

    Path("test_it.py").write_text(f"from solution import *\n{ast.unparse(_guarded(test['code']))}")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.modules.pop("test_it", None)
    tally = Tally()
    if pytest.main(["-qx", "--noconftest", "-p", "no:cacheprovider", "test_it.py"], [tally]) or tally.unpassed:
        sys.exit(1)


def _guarded(code: str) -> ast.Module:
    """Makes `assert result == expected` fail for a result that claims to equal everything."""
    vars(builtins)["_particular"] = _particular
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Compare):
            node.test.left = ast.Call(ast.Name("_particular", ast.Load()), [node.test.left], [])
    return ast.fix_missing_locations(tree)


def _particular(value: Any) -> Any:
    try:
        equals_anything = (value == object()) is True
    except Exception:
        equals_anything = False
    assert not equals_anything
    return value


if __name__ == "__main__":
    main()
