"""Finds a model's config.json, and never waits long for a hub."""

import sys
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from pathlib import Path
from threading import Thread

from jumar.errors import InputError, first_line
from jumar.models.hub import fetch

_FILES = ["config.json", "transformer/config.json"]
PATIENCE_SECONDS = 5.0


def config_folder(name: str, hub: str, download: bool) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if cached := _cached(name, hub):
        return cached
    if not download or name.startswith((".", "/", "~")):
        raise InputError(f"there is no folder '{name}'.")
    found: Future[Path] = Future()

    def ask() -> None:
        try:
            found.set_result(_from_modelscope(name) if hub == "modelscope" else fetch(name, hub, _FILES))
        except Exception as error:
            found.set_exception(error)

    try:
        with redirect_stdout(sys.stderr):
            Thread(target=ask, daemon=True).start()  # with no network, the hubs' clients retry for minutes
            return found.result(PATIENCE_SECONDS)
    except TimeoutError:
        raise InputError(f"there is no folder '{name}', and {hub} did not answer in {PATIENCE_SECONDS:g} s.") from None


def _cached(name: str, hub: str) -> Path | None:
    with suppress(Exception):  # each client has its own errors for a name that it lacks
        if hub == "modelscope":
            folder = _from_modelscope(name, offline=True)
            return folder if any((folder / file).is_file() for file in _FILES) else None
        from huggingface_hub import try_to_load_from_cache

        for file in _FILES:
            if isinstance(path := try_to_load_from_cache(name, file), str):
                return Path(path).parent
    return None


def _from_modelscope(name: str, offline: bool = False) -> Path:
    try:
        from modelscope_hub.compat import snapshot_download  # `modelscope` itself imports torch

        return Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=offline))
    except Exception as error:
        cause = "its client is not installed" if isinstance(error, ImportError) else first_line(error)
        raise InputError(f"there is no folder '{name}', nor could ModelScope serve it: {cause}") from None
