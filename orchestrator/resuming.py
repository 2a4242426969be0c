"""Checking that a run can be carried on, and with which platforms."""

from collections.abc import Sequence
from contextlib import suppress

from launchers.errors import LaunchError
from launchers.platforms import CloudPlatform
from orchestrator.accounts import Accounts
from orchestrator.config import shipped
from orchestrator.config.study import Study
from orchestrator.errors import InputError
from orchestrator.runs.folder import Run
from orchestrator.runs.history import History, Outcome, UnitHistory
from orchestrator.starting import fingerprints

CHANGED = {
    "code_sha256": "The code that runs on the machines has",
    "config_sha256": "The run's study.json has",
    "inputs": "The files under the run's inputs/ have",
    "variant_files": "The variant files have",
}


def check_unchanged(run: Run, study: Study, history: History) -> None:
    for key, now in fingerprints(run, study).items():
        if now != history.header[key]:
            raise InputError(
                f"{CHANGED[key]} changed or gone since this run began, so new scores would not "
                "belong with the old. Undo that, or start a new run; `study cleanup` saves this "
                "one's results and deletes its machines."
            )


def platforms_to_resume(history: History, asked: Sequence[str]) -> list[str]:
    """Those asked for, under the names that the run knows them by; else the unfinished ones."""
    if not asked:
        unfinished = [unit.platform for unit, past in history.units.items() if not past.complete]
        return list(dict.fromkeys(unfinished))
    known = {shipped.platform_name(unit.platform): unit.platform for unit in history.units}
    names = [known.get(shipped.platform_name(name), name) for name in asked]
    # A machine that is still out there is never left unattended.
    return list(dict.fromkeys([*names, *(attempt.unit.platform for attempt in history.live)]))


def check_accounts(history: History, accounts: Accounts) -> None:
    """To another account a live machine looks deleted."""
    accounts.require(attempt.provider for attempt in history.live)
    for attempt in history.live:
        if attempt.account != (current := accounts.name(attempt.provider)):
            raise InputError(
                f"{attempt.job} was made with {attempt.account}, and these credentials are "
                f"{current}. Use the first; or, if the provider's console shows that it is gone, "
                f"run `study cleanup {attempt.job}`."
            )


def to_rent_again(
    study: Study, history: History, platforms: Sequence[str], accounts: Accounts
) -> list[str]:
    """The cloud platforms where carrying on takes a new machine, and not just reattaching."""
    listed: set[str] = set()
    for provider in {attempt.provider for attempt in history.live}:
        with suppress(LaunchError):
            listed |= {resource.name for resource in accounts.launcher(provider).list_owned()}

    def provided_for(past: UnitHistory) -> bool:
        return any(
            attempt.outcome is Outcome.DONE or (not attempt.outcome and attempt.job in listed)
            for attempt in past.attempts
        )

    def wants_machine(name: str) -> bool:
        units = [past for unit, past in history.units.items() if unit.platform == name]
        return not units or not all(map(provided_for, units))

    rented = [name for name in platforms if isinstance(study.platform(name), CloudPlatform)]
    return list(filter(wants_machine, rented))
