"""Brings the dialects of chat messages to the one that templates expect."""

import ast
import json
import re
from typing import Any

from jumar.data.rows import TOO_DEEP, RowError, is_too_deep
from jumar.errors import InputError, did_you_mean
from jumar.types import Message

MARKS = {"images": "<image>", "videos": "<video>"}  # by the key that lists their sources, in a row or a message

_PARTS = {"image": "images", "image_url": "images", "video": "videos", "video_url": "videos"}
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_ROLE_KEY = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.I)
_CONTENT_KEY = re.compile(r"""["'](content|value)["']\s*:""", re.I)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    raise RowError(f"{what} must be text, not {str(value)[:40]}")


def is_dialogue(value: Any) -> bool:
    """Whether a prompt or an answer is given as messages, perhaps written out in a string, rather than as text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    return bool(re.match(r"\s*\[\s*\{", value) and _ROLE_KEY.search(value) and _CONTENT_KEY.search(value))


def as_messages(value: Any) -> list[Message]:
    value = parsed(value, "the messages")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RowError(f"the messages must be a list of {{role, content}} objects, not {str(value)[:40]}")
    return [_message(message, f"message {number}") for number, message in enumerate(value, 1)]


def parsed(value: Any, what: str) -> Any:
    """Reads a structure that a table stores in a string: as JSON, or as pandas writes it."""
    if not isinstance(value, str):
        return value
    try:
        try:
            found = json.loads(value, strict=False)
        except ValueError:
            found = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise RowError(f"{what} can't be read as JSON: {value[:40]!r}") from None
    if isinstance(found, dict | list) and is_too_deep(found):
        raise RowError(TOO_DEEP)
    return found


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise RowError(f"{what} must be an object with a role and content, not {str(given)[:40]!r}")
    # Templates test for keys, as in `'tool_calls' in message`, so empty ones must go.
    message = {str(key).strip().lower(): value for key, value in given.items() if value is not None and value != []}
    role = message.pop("role", None) or message.pop("from", None)
    if role is None:
        raise RowError(f"{what} has no role; its keys are {', '.join(map(str, given))}")
    role = str(role).strip().lower()
    if role not in _ROLES:
        raise RowError(f"{what} has the unknown role {role!r}. {did_you_mean(role, set(_ROLES.values())).rstrip('.')}")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if role == "function_call":
        message["tool_calls"], content = content, None
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = parsed(message["tool_calls"], f"the tool calls of {what}")
        message["tool_calls"] = [_tool_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise RowError(f"{what} has no content")
    for other_name in ("reasoning", "thinking"):
        if other_name in message:
            message.setdefault("reasoning_content", message[other_name])

    role = _ROLES[role]
    mask = message.pop("loss_mask", message.pop("weight", None))
    if mask is not None:
        if mask not in (0, 1, "0", "1"):
            raise RowError(f"the loss_mask of {what} must be 0 or 1, not {mask!r}")
        if int(mask) and role != "assistant":
            raise RowError(f"{what} has loss_mask 1, but only assistant turns can be trained")
        message["loss_mask"] = int(mask)
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        message |= _parts(content, what)
        content = message.pop("content")
    if role == "assistant" and any(kind in message for kind in MARKS):
        raise RowError(f"{what} is the assistant's and holds a picture, but a model writes only text")
    return {"role": role, "content": _content(content, role, what), **message}


def _parts(parts: list[dict[str, Any]], what: str) -> Message:
    """The content with its marks, and the sources of those parts that name one. The others' are in the row."""
    message: Message = {"content": ""}
    for part in parts:
        if part["type"] == "text":
            message["content"] += as_text(part.get("text"), f"the content of {what}")
        elif kind := _PARTS.get(str(part["type"])):
            message["content"] += MARKS[kind]
            source = part.get(part["type"]) or part.get("url") or part.get("path")
            message[kind] = [*message.get(kind, ()), *([source] if source else [])]
        else:
            raise InputError(f"{what} has a part of type '{part['type']}'. Only text, images and video can be read")
    return message


def _content(content: Any, role: str, what: str) -> str:
    if content is None:
        return ""
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, f"the content of {what}")


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise RowError(f"a tool call of {what} has no name")
    # OpenAI's format keeps arguments in a string, which most templates would quote a second time.
    arguments = parsed(function.get("arguments") or {}, f"the arguments of a tool call of {what}")
    extras = {"id": call["id"]} if "id" in call else {}
    return {**extras, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
