"""What the command line says while a command runs, and when it fails."""

import errno
import logging
import sys
import traceback

from jumar.errors import JumarError


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # sys.stderr is looked up each time, since the progress bar replaces it.
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def show_log() -> None:
    logger = logging.getLogger("jumar")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, _Terminal) for handler in logger.handlers):
        logger.addHandler(_Terminal())


def report(error: Exception) -> int:
    """Prints the failure, and returns the exit status."""
    if isinstance(error, JumarError):
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    if _disk_is_full(error):
        print("error: The disk is full. Checkpoints are intact: free some space and run again.", file=sys.stderr)
        return 1
    from jumar.diagnose.explain import explain_failure

    text = "".join(traceback.format_exception(error))
    print(text + (explain_failure(text) or ""), file=sys.stderr)
    return 1


def _disk_is_full(error: Exception) -> bool:
    # safetensors reports it as an error of its own.
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error)
