"""Finding what this tool left behind, by asking the providers, and deleting it."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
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
from orchestrator.runs.folder import known_run
from orchestrator.runs.reminders import Reminder, unattended


@dataclass(frozen=True)
class Leftover:
    resource: Resource
    delete: bool
    why: str


@dataclass
class Survey:
    leftovers: list[Leftover] = field(default_factory=list)
    reminders: list[Reminder] = field(default_factory=list)  # on record, listed or not
    unlisted: dict[str, str] = field(default_factory=dict)  # provider: why it is not known clean
    without_credentials: list[str] = field(default_factory=list)

    @property
    def doomed(self) -> list[Resource]:
        return [leftover.resource for leftover in self.leftovers if leftover.delete]


def survey(accounts: Accounts, named: Sequence[str]) -> Survey:
    """With names, only those are marked for deletion."""
    found = Survey(reminders=[each for each in unattended() if not named or each.job in named])

    def look(provider: str) -> list[Resource]:
        try:
            accounts.name(provider)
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


def sweep(
    found: Survey, accounts: Accounts, named: Sequence[str], watcher: conductor.Watcher
) -> list[str]:
    """Returns what may still be billing, each with the reason."""
    _wind_up_runs(found, accounts, watcher)
    gone_with_their_runs = {r.job for r in found.reminders} - {r.job for r in unattended()}
    doomed = [each for each in found.doomed if each.name not in gone_with_their_runs]
    problems = at_once(lambda resource: _delete(resource, accounts), doomed)
    stuck = {each.name: why for each, why in zip(doomed, problems, strict=True) if why}
    for reminder in unattended():
        if reminder in found.reminders and reminder.job not in stuck:
            deleted = any(resource.name == reminder.job for resource in doomed)
            unrecorded = reminder.run is None and reminder.provider not in found.unlisted
            if deleted or unrecorded or reminder.job in named:
                _strike_off(reminder)
            else:
                stuck[reminder.job] = (
                    "its deletion could not be confirmed by the account that made it"
                )
    return [f"{name}: {why}" for name, why in stuck.items()]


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


def _wind_up_runs(found: Survey, accounts: Accounts, watcher: conductor.Watcher) -> None:
    """Each run's own lifecycle, told to stop, pulls its results and deletes its machines."""
    jobs = {each.job for each in found.reminders if not accounts.problem(each.provider)}
    runs = {each.run for each in found.reminders if each.run and each.job in jobs}
    with ExitStack() as locks:
        opened, workers = [], []
        for run in runs:
            try:
                crew = Crew(locks.enter_context(journal.writing(run.folder)))
                crew.stop.set()
                study = loading.load(run.config)
                units = {
                    attempt.unit
                    for attempt in crew.journal.history.live
                    if attempt.job in jobs and attempt.account == accounts.name(attempt.provider)
                }
                workers += conductor.hire(run, study, crew, list(units), accounts)
            except journal.RunBusy:  # resumed since the survey
                found.leftovers = [
                    each for each in found.leftovers if known_run(each.resource.run) != run
                ]
            except (InputError, OSError, ValueError):
                continue  # a damaged run's machines are deleted from the listing instead
            else:
                opened.append((run, study, crew.journal))
        conductor.conduct(workers, watcher)
        for each in opened:
            finish(*each)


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


def _strike_off(reminder: Reminder) -> None:
    if reminder.run:
        try:
            with journal.writing(reminder.run.folder) as record:
                if any(attempt.job == reminder.job for attempt in record.history.live):
                    record.record("gone", job=reminder.job)
        except InputError:
            pass
    shutil.rmtree(home.job_homes() / reminder.job, ignore_errors=True)
