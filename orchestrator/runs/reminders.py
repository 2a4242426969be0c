"""Jobs not confirmed gone that nothing is attending to. Every command warns of them."""

import re
from dataclasses import dataclass

from orchestrator import home
from orchestrator.runs.folder import Run, is_alive, known_run


@dataclass(frozen=True)
class Reminder:
    job: str
    provider: str
    run: Run | None  # None if its folder has been moved or deleted


def job_name(run_id: str, provider: str, number: int) -> str:
    return f"study-{run_id}-{provider}-{number}"


def unattended() -> list[Reminder]:
    reminders = []
    for folder in sorted(home.job_homes().iterdir()):
        name = re.fullmatch(r"study-(?P<run>.+)-(?P<provider>[a-z]+)-\d+", folder.name)
        if name and not is_alive(name["run"]):
            reminders.append(Reminder(folder.name, name["provider"], known_run(name["run"])))
    return reminders
