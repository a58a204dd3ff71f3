"""Reads a row's test cases, in the forms that code data sets use."""

import ast
import contextlib
import json
from dataclasses import dataclass
from typing import Any

from jumar.errors import InputError
from jumar.rewards.reward import Row


@dataclass(frozen=True)
class Test:
    code: str  # raises if the solution is wrong, unless it needs pytest to run it
    pytest: bool
    imports: list[str]


@dataclass(frozen=True)
class Assertions:
    tests: list[Test]
    prefix: str  # runs before the solution
    on_text: bool  # they test the response itself, as `{response}`


@dataclass(frozen=True)
class Examples:
    inputs: list[Any]
    outputs: list[Any]
    function: str | None  # None: standard input and output


def read_cases(row: Row) -> Assertions | Examples:
    cases: Any = row.get("test_cases") or row.get("ground_truth")
    if isinstance(cases, str):
        with contextlib.suppress(ValueError):
            cases = json.loads(cases)
    function = row.get("test_case_function") or None
    match cases:
        case {"inputs": [_, *_] as inputs, "outputs": list(outputs)} if len(inputs) == len(outputs):
            return Examples(list(inputs), outputs, cases.get("fn_name") or function)
        case str() | dict() if cases:
            cases = [cases]
    if isinstance(cases, list) and cases:
        cases = [{"assert_code": case} if isinstance(case, str) else case for case in cases]
        if all(isinstance(case, dict) and isinstance(case.get("assert_code"), str) for case in cases):
            tests = [_test(case["assert_code"], case.get("entry_point") or function) for case in cases]
            return Assertions(tests, cases[0].get("import_prefix") or "", row.get("case_type") == "text")
        for given, wanted in (("stdin", "expected_stdout"), ("input", "output")):
            if all(isinstance(case, dict) and given in case and wanted in case for case in cases):
                return Examples([case[given] for case in cases], [case[wanted] for case in cases], function)
    raise InputError(
        f"test_cases must be a list of {{assert_code}} or of {{stdin, expected_stdout}}, not {cases!r:.80}"
    )


def _test(code: str, entry_point: str | None) -> Test:
    try:
        body = ast.parse(code).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"a test is not valid Python: {error}") from None
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    tests = [node for node in functions if node.name.startswith("test")]
    classes = [node for node in body if isinstance(node, ast.ClassDef) and _has_tests(node)]
    pytest = bool(classes) or any(test.args.args or test.decorator_list for test in tests)
    calls = [] if pytest else [f"{test.name}()" for test in tests]
    if entry_point and any(node.name == "check" for node in functions):
        calls.append(f"check({entry_point})")
    declarations = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    runs = any(not isinstance(node, declarations | ast.Assign) and not _is_a_bare_value(node) for node in body)
    if not (pytest or calls or runs):
        raise InputError(f"a test checks nothing, so any code would pass (`check` needs an entry_point): {code!r:.80}")
    imports = [alias.name for node in body if isinstance(node, ast.Import) for alias in node.names]
    imports += [node.module for node in body if isinstance(node, ast.ImportFrom) and node.module]
    return Test("\n".join([code, *calls]), pytest, [*imports, *["pytest"] * pytest])


def _has_tests(node: ast.ClassDef) -> bool:
    return any(isinstance(member, ast.FunctionDef) and member.name.startswith("test") for member in node.body)


def _is_a_bare_value(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and not isinstance(node.value, ast.Call)
