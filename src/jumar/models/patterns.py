"""How a recipe names parameters and modules."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from jumar.errors import InputError, did_you_mean


def matches(name: str, pattern: str) -> bool:
    """Whole dotted parts, anywhere in the name: `layers.1` is not `layers.10`, and `*norm` is every norm."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
    """The names that match any pattern. A pattern that matches none is a mistake."""
    names, selected = list(names), set()
    for pattern in patterns:
        found = {name for name in names if matches(name, pattern)}
        if not found:
            parts = {part for name in names for part in name.split(".") if not part.isdecimal()}
            raise InputError(f"{key}: '{pattern}' matches nothing. {did_you_mean(pattern, parts)}")
        selected |= found
    return selected
