"""Sorts a command's arguments: the file, recipe overrides, and the other systems' own flags."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jumar.errors import InputError
from jumar.recipe.load import parse_override


@dataclass(frozen=True)
class Arguments:
    path: Path
    overrides: list[tuple[str, Any]]  # KEY=VALUE
    flags: dict[str, list[str]]  # --a.b VALUE...


def sort_arguments(arguments: list[str]) -> Arguments:
    flags: dict[str, list[str]] = {}
    plain: list[str] = []
    taking, takes_one = plain, False  # where the next word goes
    for word in arguments:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            flags[flag] = [value] if equals else []
            taking = plain if equals else flags[flag]
            takes_one = flag.replace("-", "_") in ("config_path", "config_name")
        elif taking is not plain and _is_override(word) and (taking or "." in word.partition("=")[0]):
            plain.append(word)
            taking = plain
        else:
            taking.append(word)
            taking = plain if taking is plain or takes_one else taking
    folder, name = (_pop_one(flags, f"config_{part}") for part in ("path", "name"))
    if folder and not name:
        raise InputError("--config_path needs --config_name, the file's name in that folder.")
    if not name and (not plain or (_is_override(plain[0]) and not os.path.exists(plain[0]))):  # noqa: PTH110 (it never raises)
        raise InputError("Name a recipe or a config, as the first argument.")
    path = _in_examples(folder or "config", name) if name else Path(plain.pop(0))
    return Arguments(path, list(map(parse_override, plain)), flags)


def _is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return bool(equals) and key.replace(".", "_").isidentifier()


def _pop_one(flags: dict[str, list[str]], name: str) -> str | None:
    values = [*flags.pop(name, []), *flags.pop(name.replace("_", "-"), [])]
    return values[-1] if values else None


def _in_examples(folder: str, name: str) -> Path:
    """ROLL's launchers live in `examples`, and people write the folder with or without that."""
    file = name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
    places = [Path("examples", folder, file), Path(folder, file), Path(folder.removeprefix("examples/"), file)]
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise InputError(f"There is no {' or '.join(dict.fromkeys(map(str, places[:2])))}.")
