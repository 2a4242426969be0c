"""What a job needs in GPU memory and time, known before any machine exists. Needs no torch."""

from workloads.evo2.architecture import Architecture
from workloads.job import Precision

GPU_CHUNK = 8192  # rows at a time

_GIB = 2**30


def sites_at_once(window: int) -> int:
    return 2 if window <= 16384 else 1


def suffixes_at_once(length: int) -> int:
    """Bounds the memory of a site with many alternates. Each group repeats the prefix."""
    return max(4, 65536 // length)


def scoring_gib(architecture: Architecture, precision: Precision, window: int) -> float:
    """Peak allocated memory while scoring sites of up to three alternates."""
    if precision.startswith("arc-"):
        return _arc_gib(architecture, precision, window)
    return _engine_gib(architecture, precision, window, rows=5 * window // 2, longest=window // 2)


def long_pass_gib(architecture: Architecture, precision: Precision, length: int) -> float:
    """Peak allocated memory of `Model.score_long`."""
    if precision.startswith("arc-"):
        return _arc_gib(architecture, precision, length)
    return _engine_gib(architecture, precision, length, rows=length, longest=length)


def h100_tokens_per_second(architecture: Architecture, precision: Precision, window: int) -> float:
    """Tokens computed: a shared prefix counts once in our engine, and once a window in Arc's."""
    matrix_rate, attention_rate = _H100_FLOPS[precision]
    attention = 2 * architecture.kinds.count("attention") * architecture.width * window
    return 1 / (2 * architecture.parameters / matrix_rate + attention / attention_rate)


_H100_FLOPS: dict[Precision, tuple[float, float]] = {
    "fast": (620e12, 400e12),
    "precise": (300e12, 120e12),
    "arc-fp8": (340e12, 100e12),
    "arc-bf16": (335e12, 100e12),
    "arc-fp32": (48e12, 30e12),
}


def _engine_gib(
    architecture: Architecture, precision: Precision, window: int, rows: int, longest: int
) -> float:
    size = 4 if precision == "precise" else 2  # bytes in an operand's or a product's entry
    width = architecture.width
    streams = rows * width * (4 + size)
    cache = window * (2 * width * size + 4 * architecture.head_width)
    work = min(longest, GPU_CHUNK) * size * (3 * architecture.mlp_width + 5 * width)
    return (2 * architecture.parameters + streams + cache + work) / _GIB


def _arc_gib(architecture: Architecture, precision: Precision, length: int) -> float:
    size = 4 if precision == "arc-fp32" else 2
    # Arc's long filter holds two float32 arrays of (channel, mode, position).
    work = length * architecture.width * (8 * architecture.modes + 8 * size)
    return (size * architecture.parameters + work) / _GIB
