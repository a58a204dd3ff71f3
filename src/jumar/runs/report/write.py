"""Puts runs on the page. It holds its own styles and scripts, and its policy lets it load or run nothing else."""

import base64
import hashlib
import json
import logging
import time
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from jumar.errors import InputError
from jumar.runs.folder import RunFolder
from jumar.runs.profile.store import summaries_of_run
from jumar.runs.report.contents import contents
from jumar.runs.report.secrets import Mask

log = logging.getLogger(__name__)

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


def end_run(folder: RunFolder, state: str, message: str = "", secrets: Iterable[str] = ()) -> Path | None:
    """Notes how the run ended, and writes its page. It raises nothing, which would hide the run's own failure."""
    try:
        mask = Mask(secrets)
        folder.amend({"ended": {"state": state, "message": mask(message), "time": time.time()}})
        try:
            profiles = summaries_of_run(folder, unread_too=False)
        except InputError:
            profiles = []
        write_page([contents(folder, profiles, mask)], folder.path / NAME)
    except Exception as error:
        log.warning("The report was not written (%s). `jumar report %s` tries again.", error, folder.path)
        return None
    return folder.path / NAME


def end_failed_run(folder: RunFolder, message: str, began: float) -> None:
    """For the launcher. The first rank may have been killed, or have seen only what followed from the real fault."""
    try:
        ended = folder.facts().get("ended") or {}
    except InputError:
        return
    failed_now = ended.get("state") == "failed" and ended.get("time", 0) >= began
    if not folder.is_running() and (folder.holder.exists() or (failed_now and ended.get("message") != message)):
        end_run(folder, "failed", message)


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
