"""Windows a second, beside Arc's code in the same run."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from benchmarks.engine.bench import SEED, WINDOW, Bench, timed
from workloads.exons import Classifier, run_exons
from workloads.job import EXONS_FILE
from workloads.windows import cut_loci, generated_sequence

# By window: how many sites to score, and the batch sizes that Arc's code may choose from.
_OTHER_WINDOWS = {
    256: (160, (16, 32, 64)),
    1000: (96, (2, 4, 8, 16, 32)),
    2048: (16, (1, 2, 4, 8, 16)),
    32768: (2, (1, 2)),
}
_EXON_POSITIONS, _EXON_BATCHES = 8, (1, 2, 4)
_ARC_CODES = ("arc-bf16", "arc-kernels")


class _Best(NamedTuple):
    windows_per_second: float
    batch: int
    code: str


def sites(bench: Bench) -> None:
    counts = {"arc-bf16": 7, "arc-kernels": 5, "precise": 7, "fast": 24}
    rates = {}
    for code, count in counts.items():
        _, rates[code], tokens = bench.score(code, bench.sites(count))
        bench.report(f"sites, {code}", windows_per_second=rates[code], tokens_per_second=tokens)
    for ours, arcs, least in (
        ("fast", "arc-bf16", 3.1),
        ("fast", "arc-kernels", 2.6),
        ("precise", "arc-bf16", 1.4),
    ):
        bench.target(f"sites, {ours} over {arcs}", rates[ours] / rates[arcs], least)


def lone(bench: Bench) -> None:
    arc = bench.score("arc-bf16", bench.lone_variants(8)).windows_per_second
    for name, snvs in (("lone SNVs and indels", True), ("lone indels", False)):
        _, ours, tokens = bench.score("fast", bench.lone_variants(24, snvs))
        bench.report(name, fast=ours, tokens_per_second=tokens, arc=arc)
        bench.target(f"{name}, fast over arc-bf16", ours / arc, least=2.5)


def windows(bench: Bench) -> None:
    arc = {
        (code, window): _best(bench.model(code).score_batch, code, window, batches)
        for code in _ARC_CODES
        for window, (_, batches) in _OTHER_WINDOWS.items()
    }
    for window, (count, _) in _OTHER_WINDOWS.items():
        best = max(arc[code, window] for code in _ARC_CODES)
        bench.report(f"window {window}, Arc's best", **best._asdict())
        for kind, span in (("sites", bench.sites(count)), ("lone", bench.lone_variants(count))):
            name = f"window {window}, {kind}"
            _, ours, tokens = bench.score("fast", span, window)
            times = ours / best.windows_per_second
            bench.report(name, fast=ours, tokens_per_second=tokens, times_arc=times)
            if window >= 1000:
                bench.target(f"{name}, fast over Arc's best", times, least=1.5)


def exons(bench: Bench) -> None:
    block = bench.options["num_layers"] * 26 // 32
    classifier = Classifier(SEED, 2 * bench.options["hidden_size"])
    strands = [generated_sequence(WINDOW, seed).lower() for seed in range(2 * _EXON_POSITIONS)]
    pairs = [[each.decode() for each in strands[at : at + 2]] for at in range(0, len(strands), 2)]
    bench.model("fast").embed(strands[0], block)
    with TemporaryDirectory() as name:
        (Path(name) / EXONS_FILE).write_text(json.dumps(pairs))
        ours = len(strands) / timed(
            lambda: run_exons(bench.model("fast"), classifier, block, "fast", Path(name))
        )
    best = max(
        _best(partial(bench.model(code).embed_batch, block=block), code, WINDOW, _EXON_BATCHES)
        for code in _ARC_CODES
    )
    bench.report("exons, Arc's best", **best._asdict())
    bench.report("exons", fast=ours)
    bench.target("exons, fast over Arc's best", ours / best.windows_per_second, least=1.5)


def kernels(bench: Bench) -> None:
    """Where the GPU's time goes, in milliseconds a site. One at a time, so that none overlap."""
    for code, count in (("precise", 2), ("fast", 4)):
        model = bench.model(code)
        chosen = [cut.site for (cut,) in cut_loci([bench.sites(count)], WINDOW, "forward")]
        list(model.score(chosen[:1]))
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            seconds = sum(timed(partial(list, model.score([each]))) for each in chosen)
        del model
        spent: Counter[str] = Counter()
        for event in trace.key_averages():
            spent[_group(event.key)] += event.self_device_time_total / 1000 / count
        bench.report(f"kernels, {code}", wall=1000 * seconds / count, **spent)


def _group(kernel: str) -> str:
    if "nvjet" in kernel or "gemm" in kernel:
        return "matrix_products"
    return kernel if kernel.isidentifier() and not kernel.startswith("cu") else "other"


def _best(
    compute: Callable[[list[bytes]], object], code: str, window: int, batches: tuple[int, ...]
) -> _Best:
    """Favours Arc's code: it gets the better of two runs, and writes no records."""
    rates = []
    for size in batches:
        batch = [generated_sequence(window, seed) for seed in range(size)]
        seconds = min(timed(partial(compute, batch)) for _ in range(2))
        rates.append(_Best(size / seconds, size, code))
    return max(rates)
