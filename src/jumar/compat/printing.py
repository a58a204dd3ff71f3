"""A conversion as a short recipe, with its notes as comments."""

import textwrap
from typing import Any

from pydantic import BaseModel

from jumar.compat.convert import Conversion
from jumar.parallel.placement import spans
from jumar.recipe.load import without_secrets
from jumar.recipe.yaml_text import write_yaml

# Shown even where they have the default value, since a reader looks for them.
_ALWAYS = {"output", "name", "max_length", "batch_size", "lr", "schedule", "group_size", "max_new_tokens", "beta"}


def as_text(conversion: Conversion) -> str:
    fields = _changed(without_secrets(conversion.fields), conversion.recipe)
    for role, ids in fields.get("placement", {}).items():
        if isinstance(ids, list) and ids == sorted(set(ids)) and len(ids) > 1:
            fields["placement"][role] = spans(tuple(ids))
    lines = textwrap.wrap(f"Converted from {conversion.origin}.", 118) if conversion.origin else []
    for note in conversion.all_notes(brief=True):
        lines += textwrap.wrap(note, 118, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    # A file's text must stay in its comment, and YAML ends a line at more characters than textwrap knows.
    comments = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return "".join(f"# {line}\n" for line in comments) + write_yaml(fields, compact=True)


def _changed(fields: dict[str, Any], section: BaseModel) -> dict[str, Any]:
    kind, kept = type(section), {}
    preset = kind(name=fields["name"]) if "baseline" in kind.model_fields and "name" in fields else None
    for key, value in ((key, fields[key]) for key in kind.model_fields if key in fields):
        default, own = getattr(preset, key) if preset else kind.model_fields[key].default, getattr(section, key)
        if isinstance(own, BaseModel) and isinstance(value, dict):
            value = _changed(value, own)
        if key in _ALWAYS or own != default or (isinstance(own, BaseModel) and value):
            kept[key] = value
    return kept
