"""Statistics of ranks."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def auroc(scores: Floats, positive: Flags) -> float:
    """The chance that a positive scores higher than a negative, a tie counting half."""
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive], "left")
    up_to = np.searchsorted(negatives, scores[positive], "right")
    return float(np.mean(below + up_to) / 2 / len(negatives))


def has_both_classes(positive: Flags) -> bool:
    return bool(positive.any() and not positive.all())


def ranks(values: Floats) -> Floats:
    """From 1. Ties share their mean rank."""
    return pl.Series(values).rank("average").to_numpy()


def correlation(first: Floats, second: Floats) -> float | None:
    """None if either is constant."""
    first, second = first - first.mean(), second - second.mean()
    spread = np.sqrt((first @ first) * (second @ second))
    return float(np.clip(first @ second / spread, -1, 1)) if spread else None


def lowest_in_common(first: Floats, second: Floats, size: int) -> int:
    """How many of the `size` lowest are the same. A tie for the last place counts as in."""
    among = [values <= np.partition(values, size - 1)[size - 1] for values in (first, second)]
    return min(size, int(np.count_nonzero(among[0] & among[1])))


def counts_up_to(values: Floats, positive: Flags) -> tuple[Floats, Floats, Floats]:
    """Each distinct value in rising order, and the positives and negatives at or below it."""
    distinct, place = np.unique(values, return_inverse=True)
    positives, negatives = (np.bincount(place, each).cumsum() for each in (positive, ~positive))
    return distinct, positives.astype(float), negatives.astype(float)


def roc_curve(scores: Floats, positive: Flags) -> tuple[Floats, Floats]:
    """False and true positive rates, from (0, 0) to (1, 1)."""
    _, found, mistaken = counts_up_to(-scores, positive)
    return np.append(0, mistaken / mistaken[-1]), np.append(0, found / found[-1])
