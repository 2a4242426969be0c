"""The report's plots. Each is None where the run has nothing to draw."""

from collections.abc import Sequence

import numpy as np

from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.evaluation import EVO2, Estimate, Evaluation, Subset
from orchestrator.phrasing import dollars
from orchestrator.report.charts import Axis, Plot, lengths, linear
from orchestrator.runs.costs import Cost
from orchestrator.runs.results import Receipt

MOST_SERIES = 6  # as many as the style sheet can tell apart
_LEAST_REACH = 1e-4  # so that differences far inside the criteria do not fill the plot


def cost_against_price(costs: Sequence[Cost]) -> Plot | None:
    """Points bear their row's number in the table beside them."""
    points = [
        (number, cost.usd_per_hour, cost.usd_per_1000_scoring, cost.usd_per_1000_all_in)
        for number, cost in enumerate(costs, 1)
        if cost.usd_per_hour and cost.usd_per_1000_scoring and cost.usd_per_1000_all_in
    ]
    if not points:
        return None
    plot = Plot(
        "Cost per 1,000 variants against hourly price. The next table has the figures.",
        linear("Price per hour", [0, *(point[1] for point in points)], 0.1, money=True),
        linear("Cost per 1,000 variants", [0, *(point[3] for point in points)], 0.1, money=True),
    )
    for number, price, scoring, all_in in points:
        name = f"{costs[number - 1].platform} {costs[number - 1].precision}"
        plot.line([price, price], [scoring, all_in], kind="stem")
        plot.mark(price, all_in, f"{name}: {dollars(all_in)} all-in", shape="hollow")
        plot.mark(price, scoring, f"{name}: {dollars(scoring)} for scoring", label=str(number))
    return plot


def agreement(comparison: Comparison) -> list[Plot]:
    """The scores against each other, then their differences, which that scale hides."""
    first, second = comparison.points
    if not len(first):
        return []
    both, apart = np.append(first, second), second - first
    names = f"{comparison.second} against {comparison.first}"
    scatter = Plot(f"Scores of {names}", linear("First delta", both), linear("Second delta", both))
    ends = scatter.x.ends
    scatter.line(ends, ends, kind="guide")
    scatter.dots(first, second)
    reach = max(np.abs(apart).max(), _LEAST_REACH)
    drift = Plot(
        f"Differences of {names}", scatter.x, linear("Second minus first", [-reach, reach])
    )
    drift.line(ends, [0, 0], kind="guide")
    for calls in comparison.calls:
        if ends[0] < (delta := calls.threshold.delta) < ends[1]:
            drift.line([delta, delta], drift.y.ends, 1, "threshold")
    drift.dots(first, apart)
    return [scatter, drift]


def roc(evaluation: Evaluation) -> Plot | None:
    if not evaluation.curves:
        return None
    plot = Plot(
        "ROC curves over all labelled variants. Their areas are in the plot of AUROC by subset.",
        linear("False positive rate", [0, 1], 0),
        linear("Sensitivity", [0, 1], 0),
    )
    plot.line([0, 1], [0, 1], kind="guide")
    names = list(method_aurocs(evaluation.subsets[0]))
    for name, curve in reversed(evaluation.curves.items()):  # Evo 2 on top
        plot.line(*curve, series=names.index(name))
    plot.legend = [name if name in evaluation.curves else "" for name in names]
    return plot


def method_aurocs(subset: Subset) -> dict[str, Estimate | None]:
    return {EVO2: subset.auroc} | {each.name: each.auroc for each in subset.baselines}


def auroc_axis(evaluation: Evaluation) -> Axis:
    found = (each for subset in evaluation.subsets for each in method_aurocs(subset).values())
    ends = [end for each in found if each for end in (each.value, *(each.interval or ()))]
    return linear("AUROC", [0.5, 1, *ends], 0)


def memory(receipts: Sequence[Receipt]) -> Plot | None:
    """Results with the same GPU and precision share a line."""
    lines = {
        f"{receipt['host']['gpu']}, {receipt['precision']}": probes
        for receipt in receipts
        if (probes := [each for each in receipt.get("memory", []) if each["peak_gib"] is not None])
    }
    shown = dict(list(lines.items())[:MOST_SERIES])
    if not (every := [probe for probes in shown.values() for probe in probes]):
        return None
    plot = Plot(
        "Peak GPU memory against sequence length. The next table has the figures.",
        lengths("Bases in one pass", [probe["length"] for probe in every]),
        linear("Peak memory (GiB)", [0, *(probe["peak_gib"] for probe in every)]),
        legend=list(shown),
    )
    for series, (name, probes) in enumerate(shown.items()):
        plot.line(
            [each["length"] for each in probes], [each["peak_gib"] for each in probes], series
        )
        for probe in probes:
            shape, said = ("solid", "") if probe["fits"] else ("cross", ", then out of memory")
            title = f"{name}: {probe['peak_gib']:.1f} GiB{said}"
            plot.mark(probe["length"], probe["peak_gib"], title, series, shape)
    return plot
