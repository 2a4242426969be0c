"""Keeping the laptop from idle sleep while its machines hold the only copy of the results."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

INHIBITOR = (
    ["caffeinate", "-i"]
    if sys.platform == "darwin"
    else ["systemd-inhibit", "--what=idle:sleep", "--no-ask-password", "--why=GPUs are rented"]
)


@contextmanager
def awake() -> Iterator[None]:
    # `cat` ends when its input closes, so the inhibitor cannot outlive this process.
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(
                subprocess.Popen(
                    [*INHIBITOR, "cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        yield
