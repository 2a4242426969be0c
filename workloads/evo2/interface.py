"""All that a workload may ask of a model, whichever code computes it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Site(NamedTuple):
    """Windows of one length that begin with the same bases."""

    prefix: bytes
    suffixes: tuple[bytes, ...]


class Model(Protocol):
    def score(self, sites: Iterable[Site]) -> Iterator[list[float]]:
        """For each site in order, each window's mean log-probability of bases 2 to the last.

        Reads a few sites ahead at most. A window's score does not depend on the other windows.
        """

    def score_long(self, sequence: bytes) -> float:
        """The same mean for one sequence of any length, in as little memory as the code allows."""

    def embed(self, sequence: bytes, block: int) -> NDArray[np.float32]:
        """The output of `blocks.<block>` at the last base."""

    def with_precision(self, precision: str) -> "Model":
        """The same weights, not copied, in `fast` or `precise`. Our engine only."""
