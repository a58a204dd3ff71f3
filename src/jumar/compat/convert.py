"""From a command's arguments to a recipe, whichever system the file was written for. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from jumar.compat.arguments import sort_arguments
from jumar.compat.resize import resize
from jumar.compat.roll import translate as roll
from jumar.compat.veomni import translate as veomni
from jumar.errors import InputError
from jumar.recipe.load import overridden, read_fields, validate, with_output
from jumar.recipe.recipe import Recipe


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    fields: dict[str, Any]  # those that were set
    origin: str | None = None  # None for a recipe
    notes: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)  # the keys with no effect
    trains: bool = True

    def all_notes(self, brief: bool = False) -> list[str]:
        """`brief` writes the keys of one block as block.{a, b}."""
        blocks: dict[str, list[str]] = {}
        for key in self.idle:
            block, _, rest = key.partition(".") if brief else (key, "", "")
            blocks.setdefault(block, []).append(rest)
        listed = (
            f"{block}.{{{', '.join(keys)}}}" if keys[1:] else f"{block}.{keys[0]}".rstrip(".")
            for block, keys in blocks.items()
        )
        return [*self.notes, *([f"No effect here: {', '.join(listed)}."] if self.idle else [])]


def convert(words: list[str]) -> Conversion:
    arguments = sort_arguments(words)
    config = read_fields(arguments.path)
    system = next((system for system in (roll, veomni) if system.recognises(config)), None)
    if arguments.flags and system is not veomni:
        flag = next(iter(arguments.flags))
        raise InputError(f"No such option: --{flag}. To set a key, write KEY=VALUE, as in train.steps=10.")
    if system is None:
        fields = overridden(with_output(config, arguments.path), arguments.overrides)
        return Conversion(validate(fields), fields)

    job = system.translate(config, arguments)
    resize(job)
    fields = overridden(job.fields, job.overrides.items())
    try:
        recipe = validate(fields)
    except InputError as error:
        raise InputError(
            f"{job.path} was read as a {job.system} config. In the recipe that it gives: {error}"
        ) from None
    return Conversion(recipe, fields, f"{job.path}, a {job.system} config", job.notes, job.idle, job.trains)
