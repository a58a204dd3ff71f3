"""What the command line says when a command fails."""

import errno
import os
import sys
import time
import traceback

from jumar.errors import JumarError
from jumar.launch.verdict import Crash

_LET_THE_FIRST_SPEAK_SECONDS = 10


def report(error: Exception) -> int:
    """Prints the failure, and returns the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        # If this machine's first process has failed too, torchrun ends this one meanwhile, and it is said once.
        time.sleep(_LET_THE_FIRST_SPEAK_SECONDS)
    if isinstance(error, JumarError) and not isinstance(error, Crash):
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    if _disk_is_full(error):
        print("error: The disk is full. Checkpoints are intact: free some space and run again.", file=sys.stderr)
        return 1
    from jumar.diagnose.explain import explain_failure

    text = f"error: {error}\n" if isinstance(error, Crash) else "".join(traceback.format_exception(error))
    print(text + (explain_failure(text) or ""), file=sys.stderr)
    return 1


def _disk_is_full(error: Exception) -> bool:
    # By its words, since it may come from safetensors or from another process.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
