"""Runs, a line for each platform and precision."""

from collections.abc import Sequence

from orchestrator.runs.status import Standing
from orchestrator.views.terminal import count, dollars, moment, say, show, table


def show_standings(rows: Sequence[Standing]) -> None:
    if not rows:
        say("There are no runs under results/, and nothing is running.")
        return
    show(table(("Run", "Platform", "State", "Scored", "Cost", ""), map(_row, rows), right=(3, 4)))


def _row(row: Standing) -> tuple[object, ...]:
    machines = (
        row.deadline and f"{count(len(row.machines), 'machine')} until {moment(row.deadline)}"
    )
    return (
        row.run,
        f"{row.platform} {row.precision}",
        row.state,
        f"{row.scored:,}/{row.variants:,}",
        dollars(row.usd),
        machines or row.problem or "",
    )
