"""Journals written by hand."""

from orchestrator.runs.history import History

HEADER = {"run": "r", "max_cost": 25, "window": 8192, "strand": "forward", "model": "evo2_7b"}


def attempt(job, price, start, end, *, outcome="done", platform="P3", precision="arc-fp8", **work):
    unit = [platform, precision, 0]
    price = price and {"usd_per_hour": price, "source": "list", "date": "2026-10-09"}
    intent = {"unit": unit, "provider": "runpod", "account": "a", "location": "x", "price": price}
    ended = {"outcome": outcome, "reason": "", "work": work, "metered_seconds": None}
    return [
        {"event": "wanted", "unit": unit, "gpu": "NVIDIA H100 80GB HBM3", "gpus": 1, "variants": 1},
        {"event": "intent", "time": start, "job": job, "deadline": start + 20_000, **intent},
        {"event": "ended", "time": end - 5, "job": job, **ended},
        *[{"event": "gone", "time": end, "job": job}] * (outcome != "no capacity"),
    ]


def history(*attempts):
    return History([HEADER, *(event for events in attempts for event in events)])
