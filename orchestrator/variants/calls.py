"""What turns a score into a call."""

import math

from orchestrator.errors import InputError

# The published BRCA1 scores from an H100 and an L40S, in Arc's default precision, differ by up
# to 5.8e-4, so a call nearer than this to its threshold may change with the GPU.
DEFAULT_MARGIN = 6e-4
DAMAGING, TOLERATED = "damaging", "tolerated"


def check_threshold(threshold: float | None, margin: float = DEFAULT_MARGIN) -> None:
    if threshold is not None and not -math.inf < threshold <= 0:
        raise InputError(
            f"The threshold is {threshold}, but it is in delta units and means 'damaging below', "
            "so it must be a negative number, such as -0.0017."
        )
    if not 0 <= margin < math.inf:
        raise InputError(f"The borderline margin is {margin}, but it must be 0 or more.")
