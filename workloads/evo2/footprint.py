"""What a job needs in GPU memory and time, known before any machine exists. Needs no torch.

The estimates follow the measurements in docs/performance.md.
"""

import math
from typing import NamedTuple

from workloads.evo2.architecture import Architecture
from workloads.job import Precision, runs_arcs_code

GPU_CHUNK = 8192  # rows at a time

_WORKSPACES = 3 * 2**25  # cuBLAS keeps one for each CUDA stream
_GATE_WINDOW = 8192  # holds the longest of Arc's test sequences


class _Rates(NamedTuple):
    products: float  # operations a second that explain the time of all but attention
    attention: float
    least_block_seconds: float  # for half a window, however short


# `arc-fp8` and `arc-fp32` rest on speeds at one window. Only `fast`'s least time is measured.
_H100_RATES: dict[Precision, _Rates] = {
    "fast": _Rates(612e12, 444e12, 1.7e-4),
    "precise": _Rates(295e12, 100e12, 3.4e-4),
    "arc-fp8": _Rates(316e12, 400e12, 3.9e-4),
    "arc-bf16": _Rates(309e12, 400e12, 3.9e-4),
    "arc-fp32": _Rates(51e12, 10e12, 3.9e-4),
}


def sites_at_once(window: int) -> int:
    return 2 if window <= 16384 else 1


def suffixes_at_once(length: int) -> int:
    """Bounds the memory of a site with many alternates. Each group repeats the prefix."""
    return max(4, 32768 // length)


def scoring_gib(architecture: Architecture, precision: Precision, window: int) -> float:
    """Peak memory of a job, gates included, however many alternates its sites have."""
    if runs_arcs_code(precision):
        return _arc_gib(architecture, precision, max(window, _GATE_WINDOW))
    # A `fast` job checks a few of its variants in `precise`, which takes more.
    half = window // 2
    rows = half * (1 + suffixes_at_once(half))
    site = _pass_bytes(architecture, "precise", window, rows, longest=half)
    scoring = _gib(2 * architecture.parameters + sites_at_once(window) * site)
    return max(scoring, long_pass_gib(architecture, precision, _GATE_WINDOW))


def long_pass_gib(architecture: Architecture, precision: Precision, length: int) -> float:
    """Peak memory of `Model.score_long`. On Hopper, `fast` takes 8 KiB a base less at 7B."""
    if runs_arcs_code(precision):
        return _arc_gib(architecture, precision, length)
    work = _pass_bytes(architecture, precision, length, rows=length, longest=length)
    return _gib(2 * architecture.parameters + work)


def h100_tokens_per_second(architecture: Architecture, precision: Precision, window: int) -> float:
    """Tokens computed: a shared prefix counts once in our engine, and once a window in Arc's."""
    rates = _H100_RATES[precision]
    attention = 2 * architecture.kinds.count("attention") * architecture.width * window
    seconds = 2 * architecture.parameters / rates.products + attention / rates.attention
    least = len(architecture.kinds) * rates.least_block_seconds / (window / 2)
    return 1 / math.hypot(seconds, least)


def _pass_bytes(
    architecture: Architecture, precision: Precision, window: int, rows: int, longest: int
) -> int:
    size = 4 if precision == "precise" else 2  # bytes in an operand's or a product's entry
    width = architecture.width
    streams = rows * width * (4 + size)
    cache = window * (2 * width * size + 4 * architecture.head_width)
    chunk = min(longest, GPU_CHUNK) * size * (3 * architecture.mlp_width + 6 * width)
    return streams + cache + chunk


def _arc_gib(architecture: Architecture, precision: Precision, length: int) -> float:
    size = 4 if precision == "arc-fp32" else 2
    # Arc's long filter holds two float32 arrays of (channel, mode, position).
    work = length * architecture.width * (8 * architecture.modes + 9 * size)
    return _gib(size * architecture.parameters + work)


def _gib(tensor_bytes: int) -> float:
    return (tensor_bytes + _WORKSPACES) / 2**30
