"""AUROCs over resamples of positions.

Variants at one position tend to share an outcome, so they are drawn together. A resample is a
weight for each position, which lets the scores be sorted once for all resamples.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.analysis.metrics import Flags, Floats

RESAMPLES = 2000
SEED = 0
_BLOCK_CELLS = 1 << 17  # resamples are taken in blocks that fit the processor's cache

Interval = tuple[float, float]
Indices = NDArray[np.intp]


def resampled_aurocs(
    methods: Sequence[Floats], positive: Flags, positions: Indices, resamples: int, seed: int
) -> Floats:
    """A row for each method, on the same draws. A draw that lacks a class has no column."""
    distinct, site = np.unique(positions, return_inverse=True)
    rankings = [_Ranking(scores, positive, site) for scores in methods]
    per_site = np.stack([np.bincount(site, each) for each in (positive, ~positive)], axis=1)
    random, block = np.random.default_rng(seed), max(1, _BLOCK_CELLS // len(site))
    aurocs = [np.empty((len(methods), 0))]
    for done in range(0, resamples, block):
        weights = _draw(random, min(block, resamples - done), len(distinct))
        pairs = (weights @ per_site).prod(axis=1)
        won = np.stack([ranking.pairs_won(weights) for ranking in rankings])
        aurocs.append(won[:, pairs > 0] / pairs[pairs > 0])
    return np.hstack(aurocs)


def interval(resampled: Floats) -> Interval | None:
    """The middle 95%."""
    if not len(resampled):
        return None
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def _draw(random: np.random.Generator, resamples: int, sites: int) -> Indices:
    """How often each resample draws each site."""
    drawn = random.integers(sites, size=(resamples, sites)) + sites * np.arange(resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)


class _Ranking:
    def __init__(self, scores: Floats, positive: Flags, site: Indices) -> None:
        order = np.argsort(scores[~positive])
        negatives = scores[~positive][order]
        self._negative_sites, self._positive_sites = site[~positive][order], site[positive]
        self._below = np.searchsorted(negatives, scores[positive], "left")
        self._up_to = np.searchsorted(negatives, scores[positive], "right")

    def pairs_won(self, weights: Indices) -> Floats:
        """Pairs of a positive and a lower negative in each resample, a tie counting half."""
        lower = np.zeros((len(weights), len(self._negative_sites) + 1), np.intp)
        np.cumsum(weights.take(self._negative_sites, axis=1), axis=1, out=lower[:, 1:])
        beaten = lower.take(self._below, axis=1) + lower.take(self._up_to, axis=1)
        won: Floats = np.vecdot(beaten, weights.take(self._positive_sites, axis=1)) / 2
        return won
