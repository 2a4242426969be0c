"""Finding what this tool left behind, by asking the providers, and deleting it."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from launchers.contract import Resource
from launchers.errors import LaunchError, NoCredentials
from launchers.registry import PROVIDERS
from orchestrator import home
from orchestrator.accounts import Accounts, at_once
from orchestrator.config import loading
from orchestrator.errors import InputError
from orchestrator.execution import finish
from orchestrator.lifecycle import conductor, teardown
from orchestrator.lifecycle.worker import Crew
from orchestrator.runs import journal
from orchestrator.runs.folder import Run, known_run
from orchestrator.runs.journal import Journal
from orchestrator.runs.reminders import Reminder, unattended


@dataclass(frozen=True)
class Leftover:
    resource: Resource
    delete: bool
    why: str


@dataclass
class Survey:
    named: Sequence[str]
    accounts: dict[str, str] = field(default_factory=dict)  # provider: whose it is
    leftovers: list[Leftover] = field(default_factory=list)
    reminders: list[Reminder] = field(default_factory=list)  # on record, listed or not
    unlisted: dict[str, str] = field(default_factory=dict)  # provider: why it is not known clean
    without_credentials: list[str] = field(default_factory=list)

    @property
    def doomed(self) -> list[Resource]:
        return [leftover.resource for leftover in self.leftovers if leftover.delete]

    def spare_resumed(self, run: Run) -> None:
        self.reminders = [each for each in self.reminders if each.run != run]
        self.leftovers = [
            _judge(each.resource, self.named) if known_run(each.resource.run) == run else each
            for each in self.leftovers
        ]


def survey(accounts: Accounts, named: Sequence[str]) -> Survey:
    """With names, only those are marked for deletion."""
    found = Survey(named, reminders=[r for r in unattended() if not named or r.job in named])

    def look(provider: str) -> list[Resource]:
        try:
            found.accounts[provider] = accounts.name(provider)
            return accounts.launcher(provider).list_owned()
        except LaunchError as error:
            expected = any(reminder.provider == provider for reminder in found.reminders)
            if isinstance(error, NoCredentials) and not expected:
                found.without_credentials.append(provider)
            else:
                found.unlisted[provider] = str(error)
            return []

    resources = [resource for listed in at_once(look, PROVIDERS) for resource in listed]
    known = {name for each in resources for name in (each.name, each.id)}
    unknown = set(named) - known - {reminder.job for reminder in found.reminders}
    if unknown and not found.unlisted:
        raise InputError(f"This tool has nothing named {', '.join(sorted(unknown))} anywhere.")
    found.leftovers = [_judge(resource, named) for resource in resources]
    return found


def _judge(resource: Resource, named: Sequence[str]) -> Leftover:
    if named:
        chosen = resource.name in named or resource.id in named
        return Leftover(resource, chosen, "named" if chosen else "not named")
    run = known_run(resource.run) if resource.owner == home.owner() else None
    if resource.deadline < time.time():
        return Leftover(resource, True, "past its deadline")
    if resource.owner != home.owner():
        return Leftover(resource, False, f"belongs to {resource.owner}")
    if run and run.alive:
        return Leftover(resource, False, "its run is alive")
    return Leftover(resource, True, "its run is not alive")


def sweep(found: Survey, accounts: Accounts, watcher: conductor.Watcher) -> dict[str, str]:
    """Returns the jobs that may still be billing, each with the reason."""
    with ExitStack() as locks:
        journals = _lock_runs(found, locks)
        stuck, handled = _wind_up(found, journals, accounts, watcher)
        rest = [resource for resource in found.doomed if resource.name not in handled]
        problems = at_once(lambda resource: _delete(resource, accounts), rest)
        stuck |= {each.name: why for each, why in zip(rest, problems, strict=True) if why}
        deleted = {resource.name for resource in rest} | set(found.named)
        for reminder in found.reminders:
            if reminder.job in stuck or reminder.job in handled:
                continue
            record = journals.get(reminder.run) if reminder.run else None
            on_record = record and any(each.job == reminder.job for each in record.history.live)
            if reminder.job in deleted or not (on_record or reminder.provider in found.unlisted):
                if record and on_record:
                    record.record("gone", job=reminder.job)
                shutil.rmtree(home.job_homes() / reminder.job, ignore_errors=True)
            else:
                stuck[reminder.job] = (
                    "the account that made it could not be asked. If the provider's console "
                    f"shows that it is gone, run `study cleanup {reminder.job}`"
                )
    return stuck


def _lock_runs(found: Survey, locks: ExitStack) -> dict[Run, Journal]:
    """Holds each run that has something to delete, so that nothing resumes it meanwhile."""
    runs = [each.run for each in found.reminders] + [known_run(each.run) for each in found.doomed]
    journals = {}
    for run in dict.fromkeys(filter(None, runs)):
        try:
            journals[run] = locks.enter_context(journal.writing(run.folder))
        except journal.RunBusy:
            found.spare_resumed(run)
        except (InputError, OSError):
            continue  # a damaged run's machines are deleted from the listing instead
    return journals


def _wind_up(
    found: Survey, journals: dict[Run, Journal], accounts: Accounts, watcher: conductor.Watcher
) -> tuple[dict[str, str], set[str]]:
    """Each run's own lifecycle, told to stop, pulls its results and deletes its machines.

    Returns the jobs that it could not confirm gone, and all that it dealt with.
    """
    jobs = {each.job for each in found.reminders} | {each.name for each in found.doomed}
    opened, workers, attempts = [], [], []
    for run, record in journals.items():
        _record_late_arrivals(found.doomed, record)
        ours = [
            attempt
            for attempt in record.history.live
            if attempt.job in jobs and attempt.account == found.accounts.get(attempt.provider)
        ]
        with suppress(InputError, OSError, ValueError):
            study, crew = loading.load(run.config), Crew(record)
            crew.stop.set()
            workers += conductor.hire(run, study, crew, sorted({a.unit for a in ours}), accounts)
            opened.append((run, study, record))
            attempts += ours
    conductor.conduct(workers, watcher)
    for each in opened:
        finish(*each)
    reasons = {job: why for worker in workers for job, why in worker.undeletable.items()}
    stuck = {a.job: reasons.get(a.job, "interrupted") for a in attempts if a.gone is None}
    return stuck, {each.job for each in attempts}


def _record_late_arrivals(resources: list[Resource], record: Journal) -> None:
    """A machine that its run gave up for lost, and that has turned up since, was billed too."""
    for resource in resources:
        attempt = record.history.attempts.get(resource.name)
        if attempt and not attempt.seen and not attempt.rejected:
            record.record("seen", job=attempt.job, machine=resource.id)


def _delete(resource: Resource, accounts: Accounts) -> str | None:
    tries = 0
    while True:
        error = None
        try:
            if accounts.launcher(resource.provider).delete(resource):
                return None
        except LaunchError as failure:
            error = failure
        tries += 1
        if teardown.out_of_patience(tries, error):
            return str(error or "the provider still lists it")
        time.sleep(teardown.DELETE_POLL_SECONDS)
