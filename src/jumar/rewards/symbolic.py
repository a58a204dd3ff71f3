"""Whether two formulas are equal: math-verify's verdict, without its blindness to small numbers."""

import logging
import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from jumar.rewards.maths import ROUNDING

# It warns that its own timeouts are off. They turn a timeout into a wrong answer; the worker's deadline doesn't.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_SPELLINGS = {
    r"(?<![\\A-Za-z])sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"√(\d+|\w)": r"\\sqrt{\1}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$": r"\1 \\times 10^{\2\3}",
    r"∞": r"\\infty ",
    r"\*\*": "^",
    r"\s+": " ",
}


def equivalent(answer: str, truth: str) -> bool:
    given, expected = _parse(answer), _parse(truth)
    if given and expected and "%" not in answer + truth:
        ours, theirs = _numbers(given[0]), _numbers(expected[0])
        if ours and theirs and not (_covers(ours, theirs) and _covers(theirs, ours)):
            return False
        if (ours and _has_unknowns(expected[0])) or (theirs and _has_unknowns(given[0])):
            return False  # simplifying their difference can take minutes
    return verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True)


@lru_cache(maxsize=256)  # a group has one ground truth
def _parse(text: str) -> list[Any]:
    for pattern, latex in _SPELLINGS.items():
        text = re.sub(pattern, latex, text)
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=None)


def _numbers(value: Any) -> list[Any]:
    """The value itself if it is a number, or the numbers in a tuple, set, interval or matrix."""
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs) if value.lhs.is_Symbol else []
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.Interval | sympy.MatrixBase):
        parts = [_numbers(part) for part in (value.args[:2] if isinstance(value, sympy.Interval) else value)]
        return [number for part in parts for number in part] if all(parts) else []
    return [value] if isinstance(value, sympy.Expr) and value.is_number and value.is_finite else []


def _has_unknowns(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Symbol and bool(value.free_symbols)


def _covers(numbers: list[Any], others: list[Any]) -> bool:
    return all(any(_close(number, other) for other in others) for number in numbers)


def _close(a: Any, b: Any) -> bool:
    """By relative error. math-verify rounds to six places, where all tiny numbers are 0."""
    if a == b:
        return True
    x, y = a.evalf(30), b.evalf(30)
    if not all(part.is_Number for value in (x, y) for part in value.as_real_imag()):
        return True  # it has no numerical value here, so math-verify decides
    gap, size = abs(x - y), max(abs(x), abs(y))
    if a.has(sympy.Float) or b.has(sympy.Float):
        return bool(gap <= ROUNDING * size)
    return bool(gap <= ROUNDING * max(size, 1)) and (a - b).doit().equals(0) is not False


equivalent(r"\frac{x}{2} + \sqrt{2}", "1")  # loads the parser now, before any deadline runs
