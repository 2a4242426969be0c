"""Deleting an attempt's machine. Only the provider's word puts it down as gone."""

import time

from launchers.contract import Phase
from launchers.errors import Refused
from orchestrator.lifecycle.worker import Worker
from orchestrator.runs.history import TEARDOWN_SECONDS, Attempt

DELETE_POLL_SECONDS = 2.0
# How long to keep trying while the provider is at it, does not answer, or says no.
DELETING_SECONDS, SILENT_SECONDS, REFUSING_SECONDS = 1200, 300, 60


def delete(worker: Worker, attempt: Attempt) -> float:
    worker.activity, worker.note = "deleting", attempt.reason
    _record_if_overdue(worker, attempt)
    settled, error = worker.settled(attempt), None
    try:
        if worker.launcher.terminate(worker.task.job(attempt)) and settled:
            worker.journal.record("gone", job=attempt.job)
            worker.task.discard(attempt)
            worker.delete_tries = 0
            return 0
    except Exception as failure:
        error, worker.note = failure, str(failure)
    worker.delete_tries += 1
    if not settled or not out_of_patience(worker.delete_tries, error):
        return DELETE_POLL_SECONDS
    worker.undeletable[attempt.job] = str(error or "the provider still lists it")
    worker.delete_tries = 0
    return 0


def out_of_patience(tries: int, error: Exception | None) -> bool:
    """Counted in tries, not by the clock: a sleeping laptop has not been trying."""
    if error is None:
        patience = DELETING_SECONDS
    else:
        patience = REFUSING_SECONDS if isinstance(error, Refused) else SILENT_SECONDS
    return tries * DELETE_POLL_SECONDS >= patience


def _record_if_overdue(worker: Worker, attempt: Attempt) -> None:
    if not attempt.overdue and time.time() > attempt.deadline + TEARDOWN_SECONDS:
        status = worker.glance(attempt)
        if not status or status.phase is not Phase.GONE:
            worker.journal.record("overdue", job=attempt.job)
