import errno
from pathlib import Path
from typing import Annotated, Literal

import typer

from jumar.errors import InputError

# The last is a mount point, which the finished export can't replace.
_WRONG_PLACE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EBUSY)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run folder for its newest.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], typer.Option(help="auto is the run's own export precision.")
    ] = "auto",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter, not merged weights.")] = False,
) -> None:
    """Write a checkpoint's weights in Hugging Face's format."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Name a new folder.")
    from jumar.jobs import export as job

    found = job.find_checkpoint(checkpoint)
    try:
        job.export(found, folder.resolve(), dtype, adapter)
    except OSError as error:
        if error.errno not in _WRONG_PLACE:
            raise
        raise InputError(f"Can't write {folder}: {error.strerror}. Name a new folder inside a writable one.") from None
    print(f"Wrote step {found.manifest['step']} to {folder}")
