"""Reads the tool calls in a reply, in the formats that chat templates teach."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from jumar.rewards.reward import after_thinking

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_LLAMA_JSON = re.compile(r'\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:', re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def tool_calls(reply: str) -> list[ToolCall | None]:
    """None stands for a call that was begun but can't be read."""
    text = after_thinking(reply)
    if bodies := _TAGGED.findall(text):
        return [_xml(body) or _json(body) for body in bodies]
    _, tag, body = (part.strip() for part in text.removesuffix("<|eom_id|>").rpartition("<|python_tag|>"))
    if tag and not body.startswith("{"):
        return [ToolCall("python", {"code": body})]
    return [_json(body)] if tag or _LLAMA_JSON.match(body) else []


def _xml(body: str) -> ToolCall | None:
    function = _FUNCTION.fullmatch(body.strip())
    return ToolCall(function[1], dict(_PARAMETER.findall(function[2]))) if function else None


def _json(body: str) -> ToolCall | None:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(body, strict=False):
            case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
                if isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
                    return ToolCall(name, arguments)
    return None
