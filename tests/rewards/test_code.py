import json
import subprocess
import sys

import pytest

from jumar.errors import InputError
from jumar.rewards.code import extract_code
from jumar.rewards.grader import GradingError
from tests.support.isolation import needs_sandbox

CODE = {"name": "code", "time_limit": 60}
ADD, SUBTRACT = "def add(a: int, b: Optional[int]):\n    return a + b", "def add(a, b):\n    return a - b"
PLAIN = (
    "from solution import add\ndef test_one():\n    assert add(1, 0) == 1\ndef test_two():\n    assert add(1, 2) == 3"
)
MARKED = "import pytest\n@pytest.mark.parametrize('n', [0, 2])\ndef test_add(n):\n    assert add(1, n) == 1 + n"
CHECK = "def check(candidate):\n    assert candidate(1, 2) == THREE"
FORMS = {
    "assert": {"test_cases": json.dumps([{"assert_code": "assert add(1, 0) == 1"}, "assert add(1, 2) == 3"])},
    "test functions": {"case_type": "pytest", "test_cases": [{"assert_code": PLAIN}]},
    "pytest": {"ground_truth": MARKED},
    "check": {"test_cases": [{"assert_code": CHECK, "entry_point": "add", "import_prefix": "THREE = 3"}]},
    "function": {"test_case_function": "add", "test_cases": [{"stdin": "[1]\n[2]", "expected_stdout": "[1, 2]"}]},
    "inputs": {"test_cases": {"fn_name": "add", "inputs": [[0.1, 0.2]], "outputs": [0.3]}},
}
STDIO = {"test_cases": [{"stdin": "2 0\n", "expected_stdout": "2\n"}, {"stdin": "1 2", "expected_stdout": "3.0 "}]}
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)"


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nUse it so:\n```python\nprint('an example')\n```"


@needs_sandbox
@pytest.mark.parametrize("form", FORMS)
def test_each_form_tells_right_from_wrong(grade, form):
    assert grade(CODE, [(fenced(ADD), FORMS[form]), (fenced(SUBTRACT), FORMS[form])]) == [1, 0]


@needs_sandbox
def test_programs_and_methods_and_text(grade):
    method = "class Solution:\n    def add(self, a, b):\n        print('noise')\n        return a + b"
    text = {"case_type": "text", "test_cases": [{"assert_code": "assert {response}.endswith('\"')"}]}
    pairs = [(fenced(PROGRAM), STDIO), (method, FORMS["function"]), ('say """hi"', text)]
    pairs += [("print(2)", STDIO), (PROGRAM + "\nraise SystemExit(1)", STDIO), ("No idea.", STDIO), ("hi", text)]
    assert grade(CODE, pairs) == [1, 1, 1, 0, 0, 0, 0]


@needs_sandbox
def test_a_solution_cannot_pass_without_solving(grade):
    shortcuts = [
        "import os; os._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        """import os; os.write(3, b'{"token": "", "results": []}'); print('All tests passed'); os._exit(0)""",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
    ]
    pairs = [(code, FORMS[form]) for code in shortcuts for form in ("assert", "function")]
    pairs.append(("import pytest\ndef add(a, b): pytest.skip()", FORMS["pytest"]))
    assert grade(CODE, pairs) == [0] * len(pairs)


@needs_sandbox
def test_a_slow_solution_is_wrong_rather_than_an_error(grade):
    assert grade({"name": "code", "time_limit": 0.1}, [("import time; time.sleep(300)", STDIO)]) == [0]


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ("", "test_cases must be"),
        ("[]", "test_cases must be"),
        ([{"stdin": "1"}], "test_cases must be"),
        (["assert ("], "not valid Python"),
        ([CHECK], "checks nothing"),
        (["add(1, 2) == 3"], "checks nothing"),
        (["import no_such_package\nassert 1"], "no_such_package"),
    ],
)
def test_cases_that_could_not_tell_right_from_wrong_are_refused(grade, cases, message):
    with pytest.raises(InputError, match=message):
        grade("code", [("", {"test_cases": cases})], sandbox=False)


@pytest.mark.parametrize(
    "text",
    [
        "def f(): 2",
        "```\ndef f(): 1\n```\nBetter: ```python\ndef f(): 2\n```\n```text\ndef f(): 3\n```",
        "1. Write:\n   ```py\n   def f(): 2\n   ```",
        "```python\r\ndef f(): 2\r\n```\r\nDone.",
        "```python\ndef f(): 2",
    ],
)
def test_the_last_definition_is_taken(text):
    assert extract_code(text, "def ").strip() == "def f(): 2"


def test_a_service_runs_the_same_forms_and_its_own_faults_are_errors(grade, serve):
    def answer(path, headers, body):
        if body["code"] == "broken":
            return 200, {"status": "SandboxError", "message": "no pods", "run_result": None}
        done = subprocess.run([sys.executable, "-c", body["code"]], input=body["stdin"], capture_output=True, text=True)
        result = {"stdout": done.stdout, "stderr": done.stderr, "return_code": done.returncode}
        return 200, {"status": "Failed" if done.returncode else "Success", "run_result": result}

    pairs = [(ADD, FORMS["assert"]), (SUBTRACT, FORMS["assert"]), (PROGRAM, STDIO), ("broken", STDIO)]
    *rewards, error = grade({"name": "code", "url": serve(answer) + "/run_code"}, pairs)
    assert rewards == [1, 0, 1]
    assert isinstance(error, GradingError) and "no pods" in str(error)
