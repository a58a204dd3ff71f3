"""Puts runs on the page. It holds its own styles and scripts, and its policy lets it load or run nothing else."""

import base64
import hashlib
import json
import time
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from jumar.runs.folder import RunFolder

NAME = "report.html"
_FORMAT = 1
_SCRIPTS = ("elements", "chart", "curves", "speed", "transcripts", "details", "main")


def write_page(runs: list[dict[str, Any]], target: Path) -> None:
    def read(name: str) -> str:
        return (files(__package__) / "page" / name).read_text(encoding="utf-8")

    style, script = read("style.css"), "\n".join(['"use strict";', *(read(f"{name}.js") for name in _SCRIPTS)])
    data = {"format": _FORMAT, "written": time.strftime("%Y-%m-%d %H:%M %Z"), "runs": runs}
    # A browser's JSON has no NaN, and with no "<" nothing in the data can end the element that holds it.
    finite = json.loads(json.dumps(data, default=str), parse_constant=lambda name: None)
    text = json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")
    page = Template(read("index.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data=text
    )
    RunFolder(target.parent).write(target.name, page)


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
