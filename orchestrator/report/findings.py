"""All that the report says about a run, from its folder and what is already downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrator.analysis.agreement import Agreement, within_run
from orchestrator.analysis.baselines import baselines_among
from orchestrator.analysis.bootstrap import RESAMPLES
from orchestrator.analysis.comparison import Comparison, compare
from orchestrator.analysis.criteria import Criteria
from orchestrator.analysis.evaluation import Evaluation, evaluate
from orchestrator.analysis.labels import Labels, labels_on_hand
from orchestrator.analysis.receipts import (
    receipts_of,
    reference_receipt,
    result_name,
    scores_file,
    with_scores,
)
from orchestrator.analysis.scores import read_scores
from orchestrator.config import loading
from orchestrator.config.study import Study
from orchestrator.errors import InputError
from orchestrator.report import published
from orchestrator.runs import costs
from orchestrator.runs.costs import Cost
from orchestrator.runs.folder import Run
from orchestrator.runs.history import History
from orchestrator.runs.results import Receipt
from orchestrator.runs.status import Standing, standings

MOST_RESAMPLED = 50_000  # labelled variants; with more, intervals are narrow and slow to compute


@dataclass
class Findings:
    study: Study
    history: History
    now: float
    standings: list[Standing]
    receipts: list[Receipt]
    costs: list[Cost]
    total: Cost
    agreements: Sequence[Agreement] = ()
    beside_published: list[Comparison] = field(default_factory=list)
    evaluation: Evaluation | None = None
    notes: list[str] = field(default_factory=list)  # why something is missing

    @property
    def random_weights(self) -> bool:
        return self.study.model.random_weights


def gather(
    run: Run, now: float, labels: Labels | None, agreements: Sequence[Agreement] | None
) -> Findings:
    """Scores or labels that cannot be read cost the report a section, not the report."""
    history, receipts = run.history(), receipts_of(run)
    found = Findings(
        loading.load(run.config),
        history,
        now,
        [_with_receipt(standing, receipts) for standing in standings(run, now)],
        receipts,
        costs.by_platform(history, now),
        costs.total([history], now),
    )
    if not (scored := with_scores(receipts)):
        return found
    if labels is None:
        labels, found.notes = labels_on_hand(found.study)
    try:
        found.agreements = within_run(run, labels) if agreements is None else agreements
        found.beside_published = _beside_published(run, found, scored, labels)
    except InputError as error:
        found.notes.append(f"Agreement was not measured. {error}")
    try:
        found.evaluation = _evaluation(run, found.study, scored, labels) if labels else None
    except InputError as error:
        found.notes.append(f"Accuracy was not measured. {error}")
    return found


def _with_receipt(standing: Standing, receipts: list[Receipt]) -> Standing:
    """The journal knows whether the jobs ended well; the receipt, whether their results hold."""
    names = standing.platform, standing.precision
    receipt = next(
        (each for each in receipts if (each["platform"], each["precision"]) == names), {}
    )
    if standing.state != "complete" or receipt.get("complete"):
        return standing
    if problems := receipt.get("problems"):
        return replace(standing, state="failed", problem="; ".join(problems))
    return replace(standing, state="unfinished", problem="its results are not written yet")


def _evaluation(run: Run, study: Study, scored: list[Receipt], labels: Labels) -> Evaluation:
    receipt = reference_receipt(study, scored) or max(scored, key=lambda r: r["scoring"]["scored"])
    scores = read_scores(scores_file(run, receipt), result_name(receipt))
    resamples = RESAMPLES if min(len(scores.rows), len(labels.rows)) <= MOST_RESAMPLED else 0
    return evaluate(scores, labels, baselines_among(labels), resamples)


def _beside_published(
    run: Run, found: Findings, scored: list[Receipt], labels: Labels | None
) -> list[Comparison]:
    """The reference platform's results at each precision, on the variants that both have."""
    if found.study.model.name != published.METHOD.model or found.random_weights:
        return []
    if not (theirs := published.published_scores()):
        return []
    comparisons = []
    for precision in found.study.precisions:
        same = [each for each in scored if each["precision"] == precision]
        if receipt := reference_receipt(found.study, same):
            ours = read_scores(scores_file(run, receipt), result_name(receipt))
            comparisons.append(compare(theirs, ours, labels, Criteria(subset=True)))
    return [each for each in comparisons if each.shared]
