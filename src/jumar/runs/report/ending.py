"""What is left in the folder when a run ends. Nothing here raises, which would hide the run's own failure."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from jumar.errors import InputError
from jumar.runs.folder import RunFolder
from jumar.runs.profile.store import summaries_of_run
from jumar.runs.report.contents import contents
from jumar.runs.report.secrets import Mask
from jumar.runs.report.write import NAME, write_page

log = logging.getLogger(__name__)


def note_end(folder: RunFolder, state: str, message: str, mask: Mask) -> None:
    with suppress(OSError, InputError):
        folder.amend({"ended": {"state": state, "message": mask(message), "time": time.time()}})


def write_report(folder: RunFolder, mask: Mask) -> Path | None:
    try:
        write_page([contents(folder, summaries_of_run(folder, unread_too=False), mask)], folder.path / NAME)
    except Exception as error:
        log.warning("The report was not written (%s). `jumar report %s` tries again.", error, folder.path)
        return None
    return folder.path / NAME


def report_failure(folder: RunFolder, message: str, began: float, mask: Mask) -> None:
    """For the launcher, once the ranks that it started at `began` are gone. They may never have held the folder."""
    try:
        ended = folder.facts().get("ended") or {}
    except InputError:
        return
    is_new = ended.get("time", 0) >= began
    if folder.is_running() or not (is_new or folder.holder.exists()):
        return
    # The first rank may have been killed, or have seen only what followed from the real fault.
    if not (is_new and ended["state"] == "stopped"):
        note_end(folder, "failed", message, mask)
    if page := write_report(folder, mask):
        log.info("The report is in %s", page)
