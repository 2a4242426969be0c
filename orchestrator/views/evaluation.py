"""Accuracy against labels and baselines."""

from dataclasses import asdict, replace

from orchestrator.analysis.evaluation import Contest, Estimate, Evaluation
from orchestrator.variants.notes import CAVEAT
from orchestrator.views.terminal import say, show, table

UNCALIBRATED = "Scores are uncalibrated ranks, not diagnoses."
RANDOM_WEIGHTS = "This model's weights are random: its scores mean nothing biologically."
BASELINE_HEADERS = (
    *("Subset", "Baseline", "Variants", "Its AUROC", "Evo 2 on the same", "Evo 2 minus baseline"),
    "Leader",
)
THRESHOLD_HEADERS = "Threshold", "Damaging below", "Sensitivity", "Specificity"


def as_json(evaluation: Evaluation) -> dict[str, object]:
    whole = asdict(replace(evaluation, curves={}))
    del whole["curves"]
    return whole | {"caveat": CAVEAT}


def thresholds_as_json(evaluation: Evaluation) -> dict[str, object]:
    whole = as_json(evaluation)
    kept = {key: whole[key] for key in ("scores", "holds_for", "thresholds", "notes", "caveat")}
    return {"version": 1, "rule": "damaging if delta < threshold", **kept}


def estimate(found: Estimate | None, sign: str = "") -> str:
    if found is None:
        return "none"
    value, *ends = (f"{each:{sign}z.4f}" for each in (found.value, *(found.interval or ())))
    return f"{value} ({ends[0]} to {ends[1]})" if ends else value


def baseline_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    return [
        (
            subset.name,
            each.name,
            f"{each.variants:,}",
            *(f"{one.value:.4f}" if one else "none" for one in (each.auroc, each.evo2_auroc)),
            estimate(each.difference, "+"),
            _leader(each),
        )
        for subset in evaluation.subsets
        for each in subset.baselines
    ]


def threshold_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    return [
        (each.name, f"{each.delta:.8g}", f"{each.sensitivity:.1%}", f"{each.specificity:.1%}")
        for each in evaluation.thresholds
    ]


def threshold_terms(evaluation: Evaluation) -> str:
    method = evaluation.holds_for or "the model, window, strand and precision behind these scores"
    return (
        f"The thresholds hold only for {method}. They were set on the variants that they are "
        "measured on, so check them on others before use."
    )


def interval_terms(evaluation: Evaluation) -> str:
    if not evaluation.resamples:
        return "Intervals were not computed."
    return f"Intervals are 95%, from {evaluation.resamples:,} resamples of positions."


def show_evaluation(evaluation: Evaluation) -> None:
    say(f"Scores: {evaluation.scores}\n")
    subsets = [
        (each.name, f"{each.variants:,}", f"{each.damaging:,}", estimate(each.auroc))
        for each in evaluation.subsets
    ]
    for headers, rows, right in (
        (("Subset", "Variants", "Damaging", "AUROC"), subsets, range(1, 3)),
        (BASELINE_HEADERS, baseline_rows(evaluation), range(2, 6)),
        (THRESHOLD_HEADERS, threshold_rows(evaluation), range(1, 4)),
    ):
        if rows:
            show(table(headers, rows, right))
            say()
    say(interval_terms(evaluation))
    if evaluation.thresholds:
        say(threshold_terms(evaluation))
    for note in evaluation.notes:
        say(note)
    random = evaluation.holds_for and evaluation.holds_for.random_weights
    say(RANDOM_WEIGHTS if random else UNCALIBRATED, "bold")


def _leader(contest: Contest) -> str:
    if contest.difference is None or contest.difference.interval is None:
        return "cannot tell"
    return {1: "Evo 2", -1: contest.name, 0: "no clear leader"}[contest.difference.sign]
