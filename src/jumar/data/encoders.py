"""Turns a row into what a task trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jumar.data.attachments import Attachments, listed
from jumar.data.chat import ChatFormat
from jumar.data.formats import Layout
from jumar.data.messages import MARKS
from jumar.data.rows import Cut, Overlong, Row, RowError
from jumar.data.vision import ONLY_TEXT
from jumar.errors import InputError
from jumar.recipe.data import DataOptions
from jumar.types import Message, Prompt, Sample, Unit

Encode = Callable[[Row], list[Any]]


def encoder_for(
    task: str, chat: ChatFormat, options: DataOptions, reserved: int = 0, output: str | None = None
) -> Encode:
    """`reserved` tokens of `max_length` stay free for the response to a prompt. The result raises RowError.

    Media that rows hold as bytes are put in the run's `output` folder, unless the rows are only streamed past.
    """
    if reserved >= options.max_length:
        raise InputError(
            f"data.max_length ({options.max_length}) leaves no room for a prompt beside {reserved} new tokens. "
            "Raise it, or lower rollout.max_new_tokens."
        )
    store = Path(output, "media").expanduser().absolute() if output and not options.streaming else None
    encoder = _Encoder(chat, options, reserved, Attachments(options.media, store))
    by_task: dict[str, Encode] = {
        "pretrain": encoder.document,
        "sft": encoder.dialogue,
        "dpo": encoder.pair,
        "rlvr": encoder.prompt,
        "agentic": encoder.prompt,
    }
    return by_task[task]


@dataclass(frozen=True)
class _Encoder:
    chat: ChatFormat
    options: DataOptions
    reserved: int
    attachments: Attachments

    def document(self, row: Row) -> list[Unit]:
        """Pieces overlap by one token, since nothing predicts the first token of a piece."""
        tokens, length = self.chat.document(Layout(row, self.options.columns).text()), self.options.max_length
        pieces = [tokens[start : start + length] for start in range(0, len(tokens) - 1, length - 1)]
        if not pieces:
            raise RowError("the text has no token to train")
        return [(Sample(piece, np.arange(len(piece)) > 0, origin=row.origin),) for piece in pieces]

    def dialogue(self, row: Row) -> list[Unit]:
        layout = Layout(row, self.options.columns)
        return self._fitted([self._sample(layout.dialogue(), layout, row)], row)

    def pair(self, row: Row) -> list[Unit]:
        layout = Layout(row, self.options.columns)
        chosen, rejected = sides = [self._sample(messages, layout, row) for messages in layout.pair()]
        # One answer's first token may take in the prompt's last character. Both are scored from the same point.
        shared = min(side.trained.argmax() for side in sides)
        if not np.array_equal(chosen.identity[:shared], rejected.identity[:shared]):
            raise RowError("the chat template writes the prompt differently for the chosen and the rejected answer")
        for side in sides:
            side.trained[shared : side.trained.argmax()] = True
        return self._fitted(sides, row)

    def prompt(self, row: Row) -> list[Prompt]:
        layout = Layout(row, self.options.columns)
        messages = self._attached(layout.prompt(), row)
        if messages[-1]["role"] == "assistant":
            raise RowError("the messages end with the assistant's answer. Move it to the column ground_truth")
        tokens, media = self.chat.opening(messages, layout.tools(), row.origin)
        if len(tokens) + self.reserved > self.options.max_length:
            raise Overlong(
                f"the prompt's {len(tokens)} tokens and {self.reserved} new ones exceed "
                f"data.max_length ({self.options.max_length})"
            )
        named = {"messages": messages, "ground_truth": layout.ground_truth(), "domain": row.get("domain")}
        fields = self.attachments.lightened(row.fields, messages) if media else row.fields
        fields = fields | {name: value for name, value in named.items() if value is not None}
        return [Prompt(messages, tokens, fields, row.origin, media)]

    def _attached(self, messages: list[Message], row: Row) -> list[Message]:
        if self.chat.vision:
            return self.attachments.attach(messages, row)
        if any(listed(row, kind) or any(kind in message for message in messages) for kind in MARKS):
            raise InputError(ONLY_TEXT)
        return messages

    def _sample(self, messages: list[Message], layout: Layout, row: Row) -> Sample:
        answers = [message for message in messages if message["role"] == "assistant" and message.get("loss_mask", 1)]
        if not any(message["content"].strip() or message.get("tool_calls") for message in answers):
            raise RowError("there is nothing to train: every assistant turn is missing, empty or masked")
        return self.chat.dialogue(self._attached(messages, row), layout.tools(), row.origin)

    def _fitted(self, samples: list[Sample], row: Row) -> list[Unit]:
        limit, longest = self.options.max_length, max(map(len, samples))
        unit = tuple(_first(limit, sample, row.origin) for sample in samples)
        if longest <= limit:
            return [unit]
        if self.options.overlong == "skip":
            raise Overlong(f"its {longest} tokens exceed data.max_length ({limit})")
        if not all(sample.trained.any() for sample in unit):
            raise Overlong(f"its prompt alone fills data.max_length ({limit})")
        if any(last.stop > limit or last.frame + 1 < last.medium.grid[0] for s in unit for last in s.media[-1:]):
            raise Overlong(f"a cut at data.max_length ({limit}) would go through an image or a video")
        return Cut([unit])


def _first(count: int, sample: Sample, origin: str) -> Sample:
    media = tuple(span for span in sample.media if span.start < count)
    return Sample(sample.tokens[:count], sample.trained[:count], origin=origin, media=media)
