"""`python -m workloads`, in a job's folder."""

import io
import os
import signal
import sys
from pathlib import Path

from workloads.supervisor import run_job

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os._exit(run_job(Path.cwd()))  # a plain exit would wait for downloads that nothing now needs
