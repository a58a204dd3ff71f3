"""A row of a data file, and what can be wrong with one."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jumar.errors import InputError

MAX_ROW_SIZE = 16 << 20  # characters, in a text file
MAX_NESTING = 64

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    origin: str  # as in "train.jsonl:12"

    def get(self, column: str) -> Any:
        """A column's value, however its name is capitalised or spaced; `a.b` reaches into an object."""
        if column in self.fields:
            return self.fields[column]
        wanted = plain_name(column)
        for name, value in self.fields.items():
            if plain_name(name) == wanted:
                return value
        outer, dot, inner = column.partition(".")
        if dot and isinstance(nested := self.get(outer), dict):
            return Row(nested, self.origin).get(inner)
        return None


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a row that could not be parsed."""

    origin: str
    reason: str


class RowError(InputError):
    """One row is at fault, and the others may be fine. Whoever catches it adds the row's origin."""


class Overlong(RowError):
    """The row does not fit in `data.max_length`."""


class Cut(list[Any]):
    """The items of a row that lost its end to `data.max_length`."""


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", column).casefold()


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
