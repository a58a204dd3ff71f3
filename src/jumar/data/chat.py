"""Renders chats under the model's own template, and finds the assistant's tokens in the result.

Templates carry no markers, and render a turn differently as later turns arrive. So a dialogue is rendered once,
whole, and its assistant turns are found between the header and the closing token that short trial chats reveal.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from jumar.data.rows import RowError
from jumar.errors import InputError
from jumar.types import Message, Sample, Tokens

Tools = list[dict[str, Any]] | None

_ASK, _REPLY, _RESULT = "Jumar-asks", "Jumar-replies", "Jumar-result"
_USER: Message = {"role": "user", "content": _ASK}
_ASSISTANT: Message = {"role": "assistant", "content": _REPLY}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TOOL: Message = {"role": "tool", "content": _RESULT, "name": "look", "tool_call_id": _CALL["id"]}
_OVERRIDE = "Set model.chat_template to another template."


@dataclass(frozen=True)
class _Turn:
    """How the template writes an assistant turn."""

    header: str
    opening: str  # what the generation prompt adds to the header, such as "<think>\n"
    closers: tuple[str, ...]  # the usual one first


class ChatFormat:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self._options = template_options or {}
        self._added = {token: id for token, id in tokenizer.get_added_vocab().items() if token.strip()}
        self._encode("")  # the first call clears any stored truncation, which threads must not race to do
        closers = self._find_closers() if self.has_template else ()
        self._closers = closers
        self.end_of_turn: int | None = self._added[closers[0]] if closers else None
        self.stop_tokens = frozenset({self.end_of_turn, tokenizer.eos_token_id} - {None})

    def prompt(self, messages: list[Message], tools: Tools = None) -> Tokens:
        """Ends where the assistant's turn begins."""
        if not self.has_template:
            return self._encode(self._plain(messages, ["user"])[0], special=True)[0]
        return self._encode(self._render(messages, tools, generate=True))[0]

    def dialogue(self, messages: list[Message], tools: Tools = None) -> Sample:
        """Trains each assistant turn's content and closing token, unless the turn has `loss_mask: 0`."""
        if not self.has_template:
            return self._completion(*self._plain(messages, ["user", "assistant"]))
        turns = [message for message in messages if message["role"] == "assistant"]
        if any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            self._check_tool_turns(messages)
        text, spans = self._spans(messages, tools)
        if len(spans) != len(turns):
            raise RowError(
                f"the chat template writes {len(spans)} assistant turns for these {len(turns)} assistant messages, "
                "so the tokens to train can't be told for certain"
            )
        tokens, ends = self._encode(text)
        trained = np.zeros(len(tokens), np.bool_)
        for message, (start, end) in zip(turns, spans, strict=True):
            if message.get("loss_mask", 1):
                trained[max(1, np.searchsorted(ends, start, "right")) : np.searchsorted(ends, end) + 1] = True
        return Sample(tokens, trained)

    def continuation(self, messages: list[Message], new_messages: list[Message], tools: Tools = None) -> Tokens:
        """What follows the end-of-turn token of the last of `messages`, up to the next turn to sample."""
        # A stand-in history keeps the cost constant, and keeps sampled text away from the template.
        text, spans = self._spans([_USER, {**messages[-1], "content": _REPLY}, *new_messages], tools, generate=True)
        end = spans[0][1]
        closer = next(closer for closer in self._turn.closers if text.endswith(closer, 0, end))
        # Tokenised after its closer, as in a whole dialogue: some tokenizers treat the start of a text apart.
        tokens = self._encode(closer + text[end:])[0]
        return tokens[tokens.tolist().index(self._added[closer]) + 1 :]

    def document(self, text: str) -> Tokens:
        """Plain text, with the tokenizer's BOS if it adds one, and its EOS."""
        return self._closed(self._encode(text, special=True)[0])

    def _closed(self, tokens: Tokens) -> Tokens:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise InputError("The tokenizer has no eos_token to end a text with. Set one in tokenizer_config.json.")
        return tokens if len(tokens) and tokens[-1] == eos else np.append(tokens, np.int32(eos))

    def _completion(self, prompt: str, completion: str) -> Sample:
        tokens, ends = self._encode(prompt + completion, special=True)
        tokens = self._closed(tokens)
        first = max(1, min(int(np.searchsorted(ends, len(prompt), "right")), len(tokens) - 1))
        return Sample(tokens, np.arange(len(tokens)) >= first)

    def _plain(self, messages: list[Message], roles: list[str]) -> list[str]:
        if [message["role"] for message in messages] != roles or messages[-1].get("tool_calls"):
            raise self._no_template()
        return [message["content"] for message in messages]

    def _no_template(self) -> InputError:
        return InputError("The tokenizer has no chat template, and chats need one. Set model.chat_template.")

    def _encode(self, text: str, special: bool = False) -> tuple[Tokens, Any]:
        """The tokens, and where in the text each one ends."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"the text has half of a character, {text[error.start]!a}, as when an emoji is cut"
            ) from None
        found = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise InputError("This model's tokenizer gives no offsets. It needs a fast tokenizer (tokenizer.json).")
        ends = np.array([end for _, end in found["offset_mapping"]], np.int64)
        return np.array(found["input_ids"], np.int32), np.maximum.accumulate(ends)

    def _render(self, messages: list[Message], tools: Tools = None, generate: bool = False) -> str:
        if not self.has_template:
            raise self._no_template()
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=generate, tokenize=False, **self._options
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowError(f"the chat template refuses these messages: {error}") from error

    def _spans(
        self, messages: list[Message], tools: Tools, generate: bool = False
    ) -> tuple[str, list[tuple[int, int]]]:
        """The rendered text, and the characters of each assistant turn in it: its content and its closer."""
        text = searched = self._render(messages, tools, generate)
        turn = self._turn
        marks = (turn.header.strip(), *turn.closers)
        # Content may quote the template's own marks. Search a twin rendering in which those are defaced.
        if (twin := _defaced([messages, tools], marks)) != [messages, tools]:
            searched = self._render(twin[0], twin[1], generate)
            if len(searched) != len(text):
                raise RowError("the content quotes the chat template's own marks, and its turns can't be told apart")
        starts = [header.end() for header in re.finditer(re.escape(turn.header), searched)]
        closer = re.compile("|".join(map(re.escape, turn.closers)))
        spans = []
        for start, limit in zip(starts, [*starts[1:], len(text)], strict=False):
            if closed := closer.search(searched, start, limit):
                spans.append((start + len(turn.opening) * text.startswith(turn.opening, start), closed.end()))
            elif limit < len(text) or not (generate or text[start:] == turn.opening):
                raise RowError("the chat template leaves an assistant turn of these messages unclosed")
        return text, spans

    def _find_closers(self) -> tuple[str, ...]:
        """The tokens that end a last turn, an earlier turn, and a tool call. Mostly they are one and the same."""
        try:
            last = self._render([_USER, _ASSISTANT])
        except RowError as error:
            raise InputError(f"Even for one question and its answer, {error}. {_OVERRIDE}") from None
        tails = [last.partition(_REPLY)[2]]
        with suppress(RowError):
            tails.append(self._render([_USER, _ASSISTANT, _USER]).partition(_REPLY)[2])
        closers = [
            next((token for token in self._added_in(tail) if tail.lstrip().startswith(token)), "") for tail in tails
        ]
        if not all(closers):
            return ()
        with suppress(RowError):
            call = self._render([_USER, _CALLER]).partition(_ASK)[2].rpartition("look")[2].rstrip()
            if closers[0] not in call:
                closers += [token for token in self._added_in(call) if call.endswith(token)][:1]
        return tuple(dict.fromkeys(closers))

    def _added_in(self, text: str) -> list[str]:
        return sorted((token for token in self._added if token in text), key=len, reverse=True)

    @cached_property
    def _turn(self) -> _Turn:
        if not self._closers:
            raise InputError(
                "The chat template ends an assistant turn with no special token, so the model could not learn to stop. "
                "Set model.chat_template to a template that writes one, such as {{ eos_token }}, after each answer."
            )
        asked = self._render([_USER], generate=True).partition(_ASK)[2]
        answered = self._render([_USER, _ASSISTANT, _USER, _ASSISTANT]).split(_ASK)[1:]
        bridge = _shared_start(asked, *answered)  # from the end of a question to the start of any answer
        while bridge and any(token in asked and bridge.endswith(token[:1]) for token in self._added_in(asked)):
            bridge = bridge[:-1]  # "<think>" and "</think>" start alike, but the header holds no half token
        # What closes the question is no part of the header, which must be found after a tool's result too.
        question_end = self._render([_USER]).partition(_ASK)[2]
        header = bridge[len(_shared_start(bridge, question_end)) :]
        if not header.strip():  # as in "[INST] question [/INST] answer"
            header = bridge
        if not header.strip():
            raise InputError(f"The chat template marks no start of the assistant's turn. {_OVERRIDE}")
        return _Turn(header, asked[len(bridge) :], self._closers)

    def _check_tool_turns(self, messages: list[Message]) -> None:
        calls, results = self._tool_support
        if not calls and any(message.get("tool_calls") for message in messages):
            raise InputError(f"The chat template leaves out tool calls, or mixes them with their results. {_OVERRIDE}")
        if not results and any(message["role"] == "tool" for message in messages):
            raise InputError(f"The chat template leaves out tool results, or mixes them with answers. {_OVERRIDE}")

    @cached_property
    def _tool_support(self) -> tuple[bool, bool]:
        """Whether a call is written inside the assistant's turn, and its result outside."""
        try:
            text, spans = self._spans([_USER, _CALLER, _TOOL, _ASSISTANT], None)
        except RowError:
            return False, False
        own = "".join(text[start:end] for start, end in spans)
        return "look" in own, _RESULT in text and _RESULT not in own


def _shared_start(*texts: str) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))


def _defaced(value: Any, marks: tuple[str, ...]) -> Any:
    """A copy of the same length, in which no string holds any of `marks`."""
    if isinstance(value, str):
        for mark in marks:
            value = value.replace(mark, "~" + mark[1:])
        return value
    if isinstance(value, dict):
        return {_defaced(key, marks): item if key == "role" else _defaced(item, marks) for key, item in value.items()}
    return [_defaced(item, marks) for item in value] if isinstance(value, list) else value
