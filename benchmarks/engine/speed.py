"""Windows a second, beside Arc's code in the same run."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.profiler import ProfilerActivity, profile

from benchmarks.engine.bench import SEED, WINDOW, Bench, timed
from workloads.exons import Classifier, run_exons
from workloads.job import EXONS_FILE
from workloads.windows import cut_loci, generated_sequence

# By window: how many sites to score, and the batch sizes that Arc's code may choose from.
_OTHER_WINDOWS = {1000: (32, (8, 32)), 2048: (16, (4, 16)), 32768: (2, (1, 2))}
_EXON_POSITIONS, _EXON_BATCHES = 8, (1, 4)


def sites(bench: Bench) -> None:
    arc = bench.score("arc-bf16", bench.sites(7))
    arc_kernels = bench.score("arc-kernels", bench.sites(5))
    for code, run in (("arc-bf16", arc), ("arc-kernels", arc_kernels)):
        bench.report(f"sites, {code}", windows_per_second=run.windows_per_second)
    for code, count in (("precise", 7), ("fast", 24)):
        run = bench.score(code, bench.sites(count))
        bench.report(
            f"sites, {code}",
            windows_per_second=run.windows_per_second,
            tokens_per_second=run.tokens_per_second,
            times_arc=run.windows_per_second / arc.windows_per_second,
            times_arc_kernels=run.windows_per_second / arc_kernels.windows_per_second,
        )


def lone(bench: Bench) -> None:
    ours = bench.score("fast", bench.lone_variants(24)).windows_per_second
    arc = bench.score("arc-bf16", bench.lone_variants(4)).windows_per_second
    bench.report("lone variants", fast=ours, arc=arc, times_arc=ours / arc)


def windows(bench: Bench) -> None:
    arc = {
        window: _best_rate(bench.model("arc-kernels").score_batch, window, batches)
        for window, (_, batches) in _OTHER_WINDOWS.items()
    }
    for window, (count, _) in _OTHER_WINDOWS.items():
        run = bench.score("fast", bench.sites(count), window)
        alone = bench.score("fast", bench.lone_variants(count), window)
        rate, batch = arc[window]
        bench.report(
            f"window {window}",
            sites=run.windows_per_second,
            lone=alone.windows_per_second,
            tokens_per_second=run.tokens_per_second,
            arc_kernels=rate,
            arc_batch=batch,
            sites_times_arc=run.windows_per_second / rate,
            lone_times_arc=alone.windows_per_second / rate,
        )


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
    embed = partial(bench.model("arc-kernels").embed_batch, block=block)
    arc, batch = _best_rate(embed, WINDOW, _EXON_BATCHES)
    bench.report("exons", fast=ours, arc_kernels=arc, arc_batch=batch, times_arc=ours / arc)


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


def _best_rate(
    compute: Callable[[list[bytes]], object], window: int, batches: tuple[int, ...]
) -> tuple[float, int]:
    """Windows a second at the best batch size, and that size."""
    rates = []
    for size in batches:
        batch = [generated_sequence(window, seed) for seed in range(size)]
        rates.append((size / min(timed(partial(compute, batch)) for _ in range(2)), size))
    return max(rates)
