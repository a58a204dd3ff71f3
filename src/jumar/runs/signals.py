import os
import signal
import threading
from types import FrameType
from typing import Any


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a flag, so that the run can save first. A second Ctrl-C stops it at once."""

    def __init__(self) -> None:
        self.raised = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.raised and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.raised:
            # Not through logging, whose lock the interrupted code may hold.
            os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to stop without saving.\n")
        self.raised = True
