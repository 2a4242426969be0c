"""Setting our estimates beside what a provider says that it charged."""

from collections.abc import Sequence
from dataclasses import dataclass

from launchers.errors import LaunchError
from orchestrator.accounts import Accounts
from orchestrator.runs.history import Attempt, History


@dataclass(frozen=True)
class Charge:
    job: str
    estimated_usd: float | None
    billed_usd: float | None
    note: str


def charges_of(histories: Sequence[History], now: float) -> list[Charge]:
    accounts = Accounts()
    attempts = [attempt for history in histories for attempt in history.attempts.values()]
    return [_charge(each, accounts, now) for each in attempts if each.machine and each.cost(now)]


def _charge(attempt: Attempt, accounts: Accounts, now: float) -> Charge:
    billed, note = None, "only Runpod has a billing API for one machine"
    if attempt.provider == "runpod":
        try:
            launcher = accounts.launcher(attempt.provider)
            billed = launcher.billed(str(attempt.machine), attempt.requested, attempt.gone or now)
            note = (
                "no records yet, or another account's; that is not free" if billed is None else ""
            )
        except LaunchError as error:
            note = str(error)
    return Charge(attempt.job, attempt.cost(now), billed, note)
