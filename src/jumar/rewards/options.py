"""Checks a block that the recipe's own validation has not seen, such as an environment's `options`."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from jumar.errors import InputError, did_you_mean


def parse_block(kind: Any, value: object, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (key, *first["loc"])))
        if first["type"] == "extra_forbidden":
            known = getattr(kind, "model_fields", ())
            hint = did_you_mean(str(first["loc"][-1]), known) if known else ""
            raise InputError(f"Unknown key '{where}'. {hint}".strip()) from None
        raise InputError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None
