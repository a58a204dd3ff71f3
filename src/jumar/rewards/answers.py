"""Finds the final answer in a response."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+(?P<bare>[^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_STATED = re.compile(
    r"(?i:\banswer(?: to [^.\n]{1,60}?)?(?: is\b(?! (?:correct|right|wrong|incorrect))| would be\b| will be\b"
    r"|[ *]*[:=])|^[#* ]*(?:final )?answer[* ]*$)"
    r"|答案[是为:：]|^A:|####(?= *[-$\\]*\d[^ \n]* *$| *\S+\s*\Z)",
    re.MULTILINE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_MARKUP = re.compile(r"(?<![\w)])\*+(?=\S)|(?<=\S)\*+(?![\w(*])|__|(?<![\w}])_(?=\d)|(?<=\d)_(?![\w{])|`")
_TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")


def boxed(text: str) -> str | None:
    """The content of the last box. If that box was cut off, the answer is empty: an earlier box doesn't stand in."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    box, depth = boxes[-1], 1
    if box["bare"]:
        return box["bare"]
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : brace.start()].strip()
    return ""


def stated(text: str) -> str | None:
    """The rest of the line after the last "answer is" or its like, or the content of the last answer tags."""
    if tagged := _TAGGED.findall(text):
        return stated(tagged[-1]) or without_markup(tagged[-1])
    if not (marks := list(_STATED.finditer(text))):
        return None
    rest = text[marks[-1].end() :].lstrip(" \t\r\n:：*")
    display = _DISPLAY.match(rest)
    return display[0] if display else without_markup(rest.partition("\n")[0])


def without_markup(text: str) -> str:
    return _MARKUP.sub("", text).strip()


def without_text_commands(text: str) -> str:
    return _TEXT.sub(r"\1", text)
