"""Cut-offs in `delta` units: a variant below one is called damaging."""

from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.metrics import Flags, Floats, counts_up_to, has_both_classes

YOUDEN = "Youden"
SENSITIVITIES = {"90% sensitivity": 90, "95% sensitivity": 95}


@dataclass(frozen=True)
class Threshold:
    name: str
    delta: float
    sensitivity: float | None = None
    specificity: float | None = None


def thresholds(delta: Floats, damaging: Flags) -> list[Threshold]:
    """Youden's, and the strictest for each sensitivity, where the scores allow one.

    Each lies midway between two neighbouring scores. On a score itself, the least rounding error
    would change that variant's call.
    """
    if not has_both_classes(damaging):
        return []
    distinct, found, mistaken = counts_up_to(delta, damaging)
    if len(distinct) == 1:
        return []
    positives, negatives = found[-1], mistaken[-1]
    # In whole numbers, so that rounding decides no tie.
    places = {YOUDEN: np.argmax((found * negatives - mistaken * positives)[:-1])}
    for name, percent in SENSITIVITIES.items():
        places[name] = np.argmax(100 * found >= percent * positives)
    return [
        Threshold(
            name,
            float(distinct[at : at + 2].mean()),
            sensitivity=float(found[at] / positives),
            specificity=float(1 - mistaken[at] / negatives),
        )
        for name, at in places.items()
        if at + 1 < len(distinct)
    ]


def missing(found: list[Threshold]) -> list[str]:
    """A note on each threshold that the scores do not allow."""
    names = [threshold.name for threshold in found]
    return [
        f"There is no {name} threshold: no cut between two scores gives it."
        for name in (YOUDEN, *SENSITIVITIES)
        if name not in names
    ]
