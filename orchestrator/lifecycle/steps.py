"""Each step does the next thing that the journal calls for.

A process that starts after a crash therefore carries on with no code of its own.
"""

import logging

from orchestrator.lifecycle.launch import launch_or_close
from orchestrator.lifecycle.teardown import delete
from orchestrator.lifecycle.watch import late_arrival, watch
from orchestrator.lifecycle.worker import Worker
from orchestrator.runs.history import Outcome

log = logging.getLogger(__name__)


def step(worker: Worker) -> float | None:
    """Seconds until the next step is due, or None when there is no more to do."""
    attempt = worker.attempt
    if attempt and attempt.outcome:
        return delete(worker, attempt)
    try:
        if late_arrival(worker):
            return 0
        return watch(worker, attempt) if attempt else launch_or_close(worker)
    except Exception as error:  # whatever broke, no machine may be left to bill
        log.exception("%s failed", worker.task.unit.platform)
        reason = f"{type(error).__name__}: {error}"
        if attempt := worker.attempt:
            worker.end(attempt, Outcome.FAILED, reason)
            return 0
        worker.close(reason)
        return None
