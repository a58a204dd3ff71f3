"""Loads a user's function or class from `file.py:name`."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from jumar.errors import InputError, did_you_mean


def is_reference(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def load_reference(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"'{reference}' must name a file and something in it, as in file.py:name.")
    module = _import_file(Path(file).expanduser())
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{file} defines no '{name}'. {did_you_mean(name, defined) if defined else ''}".strip())
    return getattr(module, name)


def fingerprint(reference: str) -> str:
    """Of the file that it names, whatever its line ends."""
    text = Path(reference.rpartition(":")[0]).expanduser().read_bytes()
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file (looked in {path.resolve().parent}).")
    resolved = path.resolve()
    name = f"jumar_user_{hashlib.sha256(bytes(resolved)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, resolved)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Last, so that the file can import its neighbours without them hiding an installed package.
    sys.path.append(str(resolved.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return module
