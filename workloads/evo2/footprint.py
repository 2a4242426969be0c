"""What a job needs in GPU memory and time, known before any machine exists. Needs no torch.

The estimates follow the measurements in docs/performance.md.
"""

from workloads.evo2.architecture import Architecture
from workloads.job import Precision, runs_arcs_code

GPU_CHUNK = 8192  # rows at a time

_GIB = 2**30
_GATE_WINDOW = 8192  # holds the longest of Arc's test sequences

# Operations a second that explain the time of all but attention, and of attention.
# `arc-fp8` and `arc-fp32` are rough: they rest on speeds at one window.
_H100_RATES: dict[Precision, tuple[float, float]] = {
    "fast": (606e12, 444e12),
    "precise": (295e12, 100e12),
    "arc-fp8": (405e12, 38e12),
    "arc-bf16": (388e12, 38e12),
    "arc-fp32": (51e12, 10e12),
}
_LEAST_BLOCK_SECONDS = 3.9e-4  # for half a window, however short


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
    scoring = (2 * architecture.parameters + sites_at_once(window) * site) / _GIB
    return max(scoring, long_pass_gib(architecture, precision, _GATE_WINDOW))


def long_pass_gib(architecture: Architecture, precision: Precision, length: int) -> float:
    """Peak memory of `Model.score_long`. On Hopper, `fast` takes 8 KiB a base less at 7B."""
    if runs_arcs_code(precision):
        return _arc_gib(architecture, precision, length)
    work = _pass_bytes(architecture, precision, length, rows=length, longest=length)
    return (2 * architecture.parameters + work) / _GIB


def h100_tokens_per_second(architecture: Architecture, precision: Precision, window: int) -> float:
    """Tokens computed: a shared prefix counts once in our engine, and once a window in Arc's."""
    matrix_rate, attention_rate = _H100_RATES[precision]
    attention = 2 * architecture.kinds.count("attention") * architecture.width * window
    seconds = 2 * architecture.parameters / matrix_rate + attention / attention_rate
    return 1 / max(seconds, len(architecture.kinds) * _LEAST_BLOCK_SECONDS / (window / 2))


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
    return (size * architecture.parameters + work) / _GIB
