"""Where a run stands, from its folder alone."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.runs import costs
from orchestrator.runs.folder import Run
from orchestrator.runs.history import Attempt, UnitHistory
from workloads import records


@dataclass(frozen=True)
class Standing:
    run: Path
    platform: str
    precision: str
    state: str  # complete, running, unattended, failed or unfinished
    scored: int
    variants: int
    usd: float | None
    machines: list[str]  # not confirmed gone
    deadline: float | None
    problem: str | None


def standings(run: Run, now: float) -> list[Standing]:
    history, alive = run.history(), run.alive
    rows = []
    groups = history.groups().items()
    for (names, units), cost in zip(groups, costs.by_platform(history, now), strict=True):
        attempts = [attempt for unit in units for attempt in unit.attempts]
        live = [attempt for attempt in attempts if attempt.gone is None]
        rows.append(
            Standing(
                run.folder,
                *names,
                state=_state(units, alive, bool(live)),
                scored=sum(_scored(run, attempt) for attempt in attempts),
                variants=sum(unit.variants for unit in units),
                usd=cost.all_in_usd,
                machines=[attempt.job for attempt in live],
                deadline=max((attempt.deadline for attempt in live), default=None),
                problem=next((unit.problem for unit in units if unit.problem), None),
            )
        )
    return rows


def _state(units: list[UnitHistory], alive: bool, has_machines: bool) -> str:
    if alive and not all(unit.closed for unit in units):
        return "running"
    if has_machines:
        return "unattended"
    if all(unit.complete for unit in units):
        return "complete"
    failed = any(unit.problem not in (None, "stopped") for unit in units)
    return "failed" if failed else "unfinished"


def _scored(run: Run, attempt: Attempt) -> int:
    if attempt.outcome:
        return attempt.work.variants
    pulled = records.read(run.pulled(attempt) / records.RECORDS_FILE, "scores")
    return sum(len(record["ids"]) for record in pulled)
