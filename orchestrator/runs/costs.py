"""What runs cost, from their journals alone. Every figure is an estimate: price times time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.runs.history import Attempt, History, Outcome
from workloads.job import tokens_to_score

BILLED_PARTS = ("boot", "weights", "scoring", "other", "teardown")


@dataclass(frozen=True)
class Cost:
    """Dollar figures are None where a price is unknown, and rates where nothing was scored."""

    run: str
    platform: str
    precision: str
    attempts: int
    failed_attempts: int
    still_billing: bool
    variants: int
    all_in_usd: float | None
    fixed_usd: float | None
    usd_per_variant: float | None
    usd_per_hour: float | None
    price_source: str | None
    price_date: str | None
    billed_seconds: float
    boot_seconds: float
    weights_seconds: float
    scoring_seconds: float
    other_seconds: float
    teardown_seconds: float
    windows_per_second: float | None
    usd_per_1000_scoring: float | None
    usd_per_1000_unshared: float | None
    usd_per_1000_all_in: float | None
    estimate: bool = True


Billed = tuple[History, Attempt]


def by_platform(history: History, now: float) -> list[Cost]:
    return [
        _cost((history.run_id, *names), [(history, a) for u in units for a in u.attempts], now)
        for names, units in history.groups().items()
    ]


def total(histories: Sequence[History], now: float) -> Cost:
    everything = [(each, attempt) for each in histories for attempt in each.attempts.values()]
    return _cost(("total", "", ""), everything, now)


def billed_parts(attempt: Attempt, now: float) -> dict[str, float]:
    """Where the billed seconds went. The parts add up to the whole, whatever the two clocks say."""
    left = attempt.billed_seconds(now)
    phases = dict(attempt.work.seconds)
    wanted = {name: phases.pop(name, 0.0) for name in ("scoring", "weights")}
    wanted["other"] = sum(phases.values())
    working_from = attempt.work.began or attempt.started or attempt.ended or now
    wanted["boot"] = max(0, max(working_from, attempt.started or 0) - attempt.billed_from)
    if attempt.started and not attempt.ended:  # its phases reach the journal only when it ends
        wanted["other"] = max(0, left - wanted["boot"])
    parts = {}
    for name, seconds in wanted.items():
        parts[name] = min(seconds, left)
        left -= parts[name]
    return parts | {"teardown": left}


def _lone_variants(history: History, attempt: Attempt) -> float:
    """How many variants its work would have scored, had none shared a site."""
    window, strand = history.header["window"], history.header["strand"]
    return attempt.work.tokens / tokens_to_score(1, 1, window, strand, attempt.unit.precision)


def _cost(names: tuple[str, ...], billed: list[Billed], now: float) -> Cost:
    billed = [(history, attempt) for history, attempt in billed if not attempt.rejected]
    attempts = [attempt for _, attempt in billed]
    parts = [billed_parts(attempt, now) for attempt in attempts]
    seconds = {name: sum(each[name] for each in parts) for name in BILLED_PARTS}
    variants = sum(attempt.work.variants for attempt in attempts)
    all_in = _sum(attempt.cost(now) for attempt in attempts)
    scoring = _sum(
        attempt.usd(each["scoring"]) for attempt, each in zip(attempts, parts, strict=True)
    )
    lone_variants = sum(_lone_variants(history, attempt) for history, attempt in billed)
    prices = [attempt.price for attempt in attempts if attempt.price]
    run, platform, precision = names
    return Cost(
        run=run,
        platform=platform,
        precision=precision,
        attempts=len(attempts),
        failed_attempts=sum(attempt.outcome not in (None, Outcome.DONE) for attempt in attempts),
        still_billing=any(attempt.gone is None for attempt in attempts),
        variants=variants,
        all_in_usd=all_in,
        fixed_usd=None if all_in is None or scoring is None else all_in - scoring,
        usd_per_variant=_ratio(scoring, variants),
        usd_per_hour=_ratio(all_in, sum(seconds.values()) / 3600),
        price_source="; ".join(dict.fromkeys(price.source for price in prices)) or None,
        price_date=max((price.date for price in prices), default=None),
        billed_seconds=sum(seconds.values()),
        boot_seconds=seconds["boot"],
        weights_seconds=seconds["weights"],
        scoring_seconds=seconds["scoring"],
        other_seconds=seconds["other"],
        teardown_seconds=seconds["teardown"],
        windows_per_second=_ratio(sum(each.work.windows for each in attempts), seconds["scoring"]),
        usd_per_1000_scoring=_ratio(scoring, variants / 1000),
        usd_per_1000_unshared=_ratio(scoring, lone_variants / 1000),
        usd_per_1000_all_in=_ratio(all_in, variants / 1000),
    )


def _sum(dollars: Iterable[float | None]) -> float | None:
    known = 0.0
    for amount in dollars:
        if amount is None:
            return None
        known += amount
    return known


def _ratio(amount: float | None, per: float) -> float | None:
    return None if amount is None or not per else amount / per
