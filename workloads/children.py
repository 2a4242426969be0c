"""Python child processes that end when their parent does, even if it is killed outright."""

import os
import runpy
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

# Torch's idle threads spin unless told not to, which is many times slower on a busy CPU.
_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE"}


def start(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """As `python -m module`. Use the result in a `with`, or the pipe to it stays open."""
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "workloads.children", module, *arguments],
        stdin=subprocess.PIPE,
        env={**_DEFAULTS, **os.environ, **(environment or {})},
        pass_fds=pass_fds,
    )


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever sent: this returns when the pipe closes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
