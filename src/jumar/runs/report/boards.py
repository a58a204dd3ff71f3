"""Finds a built-in game's board in a message, so that the page can draw it."""

import re
from collections.abc import Iterator
from typing import Any

from jumar.envs.grid import GridRules


class Boards:
    """Of one environment, with the symbols that its recipe gave it."""

    def __init__(self, rules: type[GridRules], lookup: Any) -> None:
        symbols = lookup if isinstance(lookup, dict) and lookup else rules.model_fields["grid_lookup"].default
        kinds = {str(code): kind for code, kind in enumerate(zip(rules.tiles, rules.meanings, strict=True))}
        self.tiles: dict[str, Any] = {}
        for code, symbol in symbols.items():
            if symbol and str(code) in kinds:
                tile, meaning = kinds[str(code)]
                self.tiles.setdefault(str(symbol), tile._asdict() | {"meaning": meaning})
        self._cell = re.compile("|".join(map(re.escape, sorted(self.tiles, key=len, reverse=True))) or "(?!)")
        row = f"(?>{self._cell.pattern}){{2,32}}+"
        self._board = re.compile(rf"{row}(?:\n{row}){{1,31}}(?!\S)")

    def split(self, text: str) -> Iterator[str | list[list[str]]]:
        """The text, with each board as rows of symbols."""
        done = 0
        for found in self._board.finditer(text):
            rows = [self._cell.findall(line) for line in found[0].split("\n")]
            if len(set(map(len, rows))) == 1:
                yield text[done : found.start()]
                yield rows
                done = found.end()
        yield text[done:]


def boards_by_tag(env: Any) -> dict[str, Boards]:
    from jumar.envs.frozen_lake import LakeRules
    from jumar.envs.sokoban import SokobanRules

    games: dict[str, type[GridRules]] = {"frozen_lake": LakeRules, "sokoban": SokobanRules}
    found = {}
    for entry in env if isinstance(env, list) else [env]:
        if isinstance(entry, dict) and (rules := games.get(str(entry.get("name")))):
            lookup = options.get("grid_lookup") if isinstance(options := entry.get("options"), dict) else None
            found[str(entry.get("tag") or entry["name"])] = Boards(rules, lookup)
    return found
