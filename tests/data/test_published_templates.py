"""Models' own chat templates, unmodified, as the TRL package carries them."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from jumar.data.chat import ChatFormat
from tests.support.templates import assistant, tokenizer_with, trained_texts, user

TRL = find_spec("trl")
pytestmark = pytest.mark.skipif(not TRL, reason="needs the bench extra")

QWEN = ["qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_vl", "qwen3_5_think", "qwen3_5_nothink"]
CLOSERS = {
    **dict.fromkeys(QWEN, "<|im_end|>"),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["gemma", "gemma3"], "<end_of_turn>"),
    "mistral": "</s>",
}
SPECIAL = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<start_of_turn>", "<end_of_turn>"]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


def chat_of(name):
    tokenizer = tokenizer_with((Path(TRL.origin).parent / f"chat_templates/{name}.jinja").read_text())
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return ChatFormat(tokenizer)


def trained(chat, messages, tools=None):
    sample = chat.dialogue(messages, tools)
    assert sample.tokens.tolist() == chat.tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)
    return trained_texts(chat.tokenizer, sample)


@pytest.mark.parametrize("name", CLOSERS)
def test_the_answers_and_their_closers_are_trained(name):
    texts = trained(chat_of(name), [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")])
    # Qwen3 and Qwen3.5 write an empty thought before the last answer.
    answers = [text.rpartition("</think>")[2].lstrip() for text in texts]
    assert answers == [said + CLOSERS[name] for said in ("A1", "A2")]


@pytest.mark.parametrize("name", CLOSERS)
def test_a_sampled_turn_is_continued_as_the_whole_chat_is_written(name):
    chat, history, new = chat_of(name), [user("Q1"), assistant("A1")], [user("Q2")]
    following = chat.tokenizer.decode([chat.end_of_turn, *chat.continuation(history, new).tokens])
    assert chat.tokenizer.decode(chat.prompt(history + new)).endswith("A1" + following)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_reasoning_and_a_tool_call_are_trained_and_the_result_is_not(name):
    messages = [
        user("Q1"),
        assistant("A1"),
        user("Q2"),
        assistant("", reasoning_content="A plan", tool_calls=[CALL]),
        {"role": "tool", "content": "Outcome"},
        assistant("A2", reasoning_content="A check"),
    ]
    first, call, last = trained(chat_of(name), messages, TOOLS)
    assert first == "A1<|im_end|>"
    assert call.removeprefix("<think>\n").startswith("A plan\n</think>\n\n<tool_call>")
    assert "add" in call and call.endswith("</tool_call><|im_end|>")
    assert last.removeprefix("<think>\n") == "A check\n</think>\n\nA2<|im_end|>"
