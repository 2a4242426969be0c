"""Seeing a run through, from its first machine to its result files."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.accounts import Accounts
from orchestrator.analysis.agreement import Agreement, within_run
from orchestrator.analysis.receipts import reference_receipt
from orchestrator.analysis.scores import Method
from orchestrator.config.sources import locate
from orchestrator.config.study import Study
from orchestrator.errors import Exit, StudyError
from orchestrator.lifecycle import conductor
from orchestrator.lifecycle.awake import awake
from orchestrator.lifecycle.worker import Crew, Worker
from orchestrator.report.page import write_report
from orchestrator.runs.folder import Run
from orchestrator.runs.history import Attempt, History
from orchestrator.runs.journal import Journal
from orchestrator.runs.merge import Pulled
from orchestrator.runs.results import Receipt, write_results
from orchestrator.variants.output import write_output

REWRITE_SECONDS = 15


@dataclass
class Finished:
    run: Run
    still_billing: list[Attempt]
    receipts: list[Receipt] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    scores_to: Path | None = None  # the user's `-o`, once it is written
    problem: str | None = None  # with the files, as opposed to the jobs

    @property
    def problems(self) -> list[str]:
        jobs = [f"{r['platform']}: {each}" for r in self.receipts for each in r["problems"]]
        machines = [
            f"{each.job} ({each.provider}, {each.location}, id {each.machine or 'unknown'}) "
            "MAY STILL BE BILLING. Run `study cleanup`."
            for each in self.still_billing
        ]
        return [*jobs, *filter(None, [self.problem]), *machines]

    @property
    def exit_code(self) -> Exit:
        if self.still_billing:
            return Exit.STILL_BILLING
        complete = not self.problem and all(receipt["complete"] for receipt in self.receipts)
        return Exit.DONE if complete else Exit.FAILED


def execute(
    run: Run,
    study: Study,
    journal: Journal,
    platforms: Sequence[str],
    accounts: Accounts,
    watcher: conductor.Watcher,
) -> Finished:
    units = conductor.want(run, study, journal, platforms)
    workers = conductor.hire(run, study, Crew(journal), units, accounts)
    rewrite_at = time.monotonic() + REWRITE_SECONDS

    def watch_and_write(workers: Sequence[Worker], signals: int) -> None:
        nonlocal rewrite_at
        if not signals and (began := time.monotonic()) > rewrite_at:
            rewrite_at = began + REWRITE_SECONDS
            write_results(run, study, journal.history, time.time())
            rewrite_at += 50 * (time.monotonic() - began)  # rarely, where it takes long
        watcher(workers, signals)

    with awake() if any(worker.task.rented for worker in workers) else nullcontext():
        conductor.conduct(workers, watch_and_write)
    return finish(run, study, journal)


def finish(run: Run, study: Study, journal: Journal) -> Finished:
    """Whatever goes wrong with the files, the caller still learns what may be billing."""
    history = journal.history
    for unit, past in history.units.items():
        if not past.closed and all(attempt.gone for attempt in past.attempts):
            journal.record("closed", unit=unit, problem="stopped")
    journal.flush()
    finished = Finished(run, history.live)
    try:
        finished.receipts = write_results(run, study, history, time.time())
        finished.scores_to = _write_users_output(run, study, history, finished.receipts)
        finished.agreements = within_run(run)
        write_report(run, agreements=finished.agreements)
    except Exception as error:
        if not isinstance(error, OSError | StudyError):
            logging.getLogger(__name__).exception("writing the results failed")
        finished.problem = f"Not all result files were written: {error}"
    return finished


def _write_users_output(
    run: Run, study: Study, history: History, receipts: list[Receipt]
) -> Path | None:
    receipt = reference_receipt(study, receipts)
    if not (history.header["scores_to"] and receipt and all(r["complete"] for r in receipts)):
        return None
    output = Path(history.header["scores_to"])
    scores = Pulled(run, history.groups()[receipt["platform"], receipt["precision"]]).scores()
    files = [locate(source) for source in study.variants]
    method = str(Method.of(receipt))
    write_output(
        files, run.inputs, scores, output, study.threshold, margin=study.margin, method=method
    )
    return output
