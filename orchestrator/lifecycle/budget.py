"""Turning a cap in dollars into deadlines, which the machines then carry themselves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orchestrator.runs.history import TEARDOWN_SECONDS, Attempt, History


class Request(NamedTuple):
    """Time asked for one machine: the least that is worth paying for, and a comfortable amount."""

    usd_per_hour: float
    least: float
    wanted: float

    def seconds(self, comfort: float) -> float:
        if not self.usd_per_hour:
            return self.wanted
        return self.least + comfort * (self.wanted - self.least)

    def cost(self, seconds: float) -> float:
        return self.usd_per_hour * (seconds + TEARDOWN_SECONDS) / 3600


def reserved(attempt: Attempt, now: float) -> float:
    """What an attempt has cost, or the most that it can if it may still be billing."""
    end = now if attempt.gone else max(now, attempt.deadline + TEARDOWN_SECONDS)
    return attempt.cost(end) or 0


def unreserved(history: History, now: float) -> float:
    return history.max_cost - sum(reserved(attempt, now) for attempt in history.attempts.values())


def comfort(requests: Sequence[Request], dollars: float) -> float:
    """How far from `least` (0) to `wanted` (1) all of them can go for this money."""
    least = sum(each.cost(each.least) for each in requests)
    wanted = sum(each.cost(each.wanted) for each in requests)
    if wanted <= dollars:
        return 1
    return (dollars - least) / (wanted - least) if least < dollars else 0


def grant(request: Request, others: Iterable[Request], dollars: float) -> float | None:
    """Seconds for `request`, leaving a like share for the others that have yet to launch."""
    if request.usd_per_hour and request.cost(request.least) > dollars:
        return None
    return request.seconds(comfort([request, *others], dollars))
