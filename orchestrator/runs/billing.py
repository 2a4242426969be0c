"""Setting our estimates beside what a provider says that it charged."""

from collections.abc import Sequence
from dataclasses import dataclass

from launchers.errors import LaunchError
from launchers.registry import PLATFORM_TYPES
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
    return Charge(attempt.job, attempt.cost(now), *_billed(attempt, accounts, now))


def _billed(attempt: Attempt, accounts: Accounts, now: float) -> tuple[float | None, str]:
    """USD, or else why that is not known."""
    if not PLATFORM_TYPES[attempt.provider].has_billing_api:
        return None, "only Runpod has a billing API for one machine"
    try:
        launcher = accounts.launcher(attempt.provider)
        usd = launcher.billed(str(attempt.machine), attempt.requested, attempt.gone or now)
    except LaunchError as error:
        return None, str(error)
    if usd is None:
        return None, "no records yet, or another account's; that is not free"
    return usd, ""
