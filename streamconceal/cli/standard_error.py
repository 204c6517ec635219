"""Standard error for a command whose work must not depend on whether its messages can be delivered."""

import io
import os
import sys
from typing import Any

_STDERR_DESCRIPTOR = 2


class _BestEffortFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def ignore_stderr_failures() -> None:
    """Discard messages if standard error is closed, is a broken pipe, or is on a full disk."""
    if sys.stderr is None:
        # Otherwise the next file that is opened gets the descriptor, and receives the libraries' messages.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)
        os.set_inheritable(_STDERR_DESCRIPTOR, True)
    sys.stderr = io.TextIOWrapper(
        _BestEffortFile(_STDERR_DESCRIPTOR, "w", closefd=False),
        sys.stderr.encoding if sys.stderr else None,
        "backslashreplace",
        line_buffering=True,
    )
