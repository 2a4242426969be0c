"""What a reader must know first."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.evaluation import Evaluation
from orchestrator.phrasing import count, dollars
from orchestrator.report.findings import Findings

Tone = Literal["good", "mixed", "bad"]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    detail: str


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    detail: str


def verdict(found: Findings) -> Verdict:
    states = [standing.state for standing in found.standings]
    if "unattended" in states:
        return Verdict(
            "bad",
            "A machine may still be billing",
            "Nothing is watching it. `study resume` carries on, and `study cleanup` deletes it.",
        )
    if "running" in states:
        return Verdict("mixed", "Still running", "`study report` brings this page up to date.")
    machines, precisions = _across(found, "platforms"), _across(found, "precisions")
    complete = set(states) == {"complete"}
    detail = _agreement([*machines, *precisions])
    if not complete:
        detail += " `study logs` shows why results are missing, and `study resume` carries on."
    if not all(each.met for each in machines):
        return Verdict("bad", "The machines do not agree", detail)
    if "complete" not in states:
        return Verdict(
            "bad", "The run failed" if "failed" in states else "The run did not finish", detail
        )
    if not complete:
        return Verdict("mixed", "The run is only partly complete", detail)
    if not all(each.met for each in precisions):
        return Verdict("mixed", "The precisions do not agree", detail)
    if machines or precisions:
        return Verdict("good", f"The {'machines' if machines else 'precisions'} agree", detail)
    return Verdict("good", "The run is complete", detail)


def figures(found: Findings) -> Iterator[Figure]:
    complete = sum(standing.state == "complete" for standing in found.standings)
    total = found.total
    attempts = f"{count(total.attempts, 'machine')}, {total.failed_attempts:,} failed"
    yield Figure("Results complete", f"{complete} of {len(found.standings)}", attempts)
    if machines := _across(found, "platforms"):
        value = f"{sum(each.met for each in machines)} of {len(machines)}"
        yield Figure("Machines that agree", value, "with the reference platform")
    if found.evaluation:
        yield from _accuracy(found.evaluation)
    if total.all_in_usd != 0:
        rates = [
            (c.usd_per_1000_scoring, c.platform) for c in found.costs if c.usd_per_1000_scoring
        ]
        title = "Estimated cost so far" if total.still_billing else "Estimated cost"
        detail = f"cap {dollars(found.history.max_cost)}"
        if rates:
            detail = f"scoring from {dollars(min(rates)[0])} per 1,000, on {min(rates)[1]}"
        yield Figure(title, dollars(total.all_in_usd), detail)


def _accuracy(evaluation: Evaluation) -> Iterator[Figure]:
    whole = evaluation.subsets[0]
    if whole.auroc:
        detail = f"on {count(whole.variants, 'labelled variant')}"
        if interval := whole.auroc.interval:
            detail = f"{interval[0]:.3f} to {interval[1]:.3f}, {detail}"
        yield Figure("AUROC", f"{whole.auroc.value:.3f}", detail)


def _across(found: Findings, across: str) -> list[Comparison]:
    return [each.comparison for each in found.agreements if each.across == across]


def _agreement(comparisons: list[Comparison]) -> str:
    if not comparisons:
        return "Agreement needs two complete sets of scores, so it was not measured."
    sentence = "Every comparison met the criteria"
    if missed := [each for each in comparisons if not each.met]:
        others = f", as did {count(len(missed) - 1, 'other pair')}" if len(missed) > 1 else ""
        sentence = f"Against {missed[0].first}, {missed[0].second} missed the criteria{others}"
    if changed := max((calls.changed for each in comparisons for calls in each.calls), default=0):
        return f"{sentence}. Up to {count(changed, 'call')} changed at one threshold."
    return f"{sentence}."
