"""Copying a job's records as they appear, and keeping count of what they show is done."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from launchers.contract import LOG_FILE
from launchers.errors import BadMachine, Unreachable
from orchestrator.errors import InputError
from orchestrator.files import AppendLog, whole_lines
from orchestrator.runs.history import Work
from workloads.job import Workload
from workloads.records import RECORDS_FILE, DamagedRecordError, Record, decode

Fetch = Callable[[str, int], bytes]

# A shared file system can show a line before all of its bytes.
DAMAGED_READS_ALLOWED = 5


class Progress:
    """What all of a unit's attempts have done between them."""

    def __init__(self, ids: range, workloads: list[Workload]) -> None:
        self.ids = ids
        self.workloads = workloads
        self.scored = bytearray(len(ids))
        self.done: set[str] = set()

    @property
    def unscored(self) -> int:
        return self.scored.count(0) if "scoring" in self.workloads else 0

    @property
    def remaining(self) -> list[Workload]:
        return [
            workload
            for workload in self.workloads
            if (self.unscored if workload == "scoring" else workload not in self.done)
        ]

    def scored_ids(self) -> list[int]:
        return [id for id, scored in zip(self.ids, self.scored, strict=True) if scored]

    def count(self, record: Record) -> None:
        if record["kind"] == "done":
            self.done.add(record["workload"])
        elif record["kind"] == "scores":
            for id in record["ids"]:
                self.scored[self.ids.index(id)] = 1


class Copy:
    """One attempt's records and log on this machine."""

    def __init__(self, folder: Path, progress: Progress, run_folder: Path) -> None:
        self.work = Work()
        self.phase: str | None = None
        self.failure: Record | None = None
        self._progress = progress
        self._clock = 0.0
        self._damaged_reads: Counter[int] = Counter()
        self._records = AppendLog(folder / RECORDS_FILE, run_folder)
        self._log = AppendLog(folder / LOG_FILE, run_folder)
        self._log.recover()
        try:
            for line in self._records.recover().splitlines(keepends=True):
                self._count(decode(line))
        except DamagedRecordError as error:
            raise InputError(
                f"{self._records.path} is damaged. Delete it, and `study resume` fetches or scores "
                "that part again."
            ) from error

    def pull(self, fetch: Fetch, *, to_the_end: bool) -> None:
        while lines := whole_lines(fetch(RECORDS_FILE, self._records.size)):
            self._keep(lines)
            if not to_the_end:
                break
        self._log.append(fetch(LOG_FILE, self._log.size))

    def flush(self) -> bool:
        return self._records.flush() and self._log.flush()

    def _keep(self, lines: bytes) -> None:
        kept = 0
        try:
            for line in lines.splitlines(keepends=True):
                self._count(decode(line))
                kept += len(line)
        except DamagedRecordError as error:
            offset = self._records.size + kept
            self._damaged_reads[offset] += 1
            lasting = self._damaged_reads[offset] > DAMAGED_READS_ALLOWED
            raise (BadMachine if lasting else Unreachable)(str(error)) from error
        finally:
            self._records.append(lines[:kept])

    def _count(self, record: Record) -> None:
        self._progress.count(record)
        work = self.work
        if self.phase and record["kind"] != "host":  # which follows the wait for a restart
            elapsed = max(0, record["time"] - self._clock)
            work.seconds[self.phase] = work.seconds.get(self.phase, 0) + elapsed
        self._clock = record["time"]
        match record["kind"]:
            case "host":
                self.phase = self.failure = None
            case "phase":
                self.phase = record["name"]
                work.began = work.began or record["time"]
            case "scores":
                work.variants += len(record["ids"])
                work.windows += record["windows"]
                work.tokens += record["tokens"]
            case "failed":
                self.failure = record
