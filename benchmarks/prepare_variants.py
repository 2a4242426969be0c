"""Times preparing a genome's worth of variants, from VCF and from TSV, and checks the targets.

    python benchmarks/prepare_variants.py [--variants 5000000] [--genome 3100000000]

The reference is generated, with 24 soft-masked contigs that each have a gap of N. One variant in
seven is an indel, and the VCF has INFO fields and a genotype. At the defaults this needs 11 GB of
disk. Each measurement runs in a fresh process, so its time and peak memory are its own.
"""

import argparse
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pysam

from orchestrator.variants.output import write_output
from orchestrator.variants.prepare import Selection, prepare
from orchestrator.variants.store import load_manifest

TARGET_SECONDS, TARGET_GB, TARGET_VARIANTS = 60, 2, 5_000_000
CONTIG_WEIGHTS = np.linspace(250, 50, 24)  # the largest is 215 Mb of 3.1 Gb
BASES = np.frombuffer(b"ACGT", np.uint8)
LINE = 60
VCF_HEADER = """\
##fileformat=VCFv4.2
##INFO=<ID=AF,Number=A,Type=Float,Description="Allele frequency">
##INFO=<ID=DP,Number=1,Type=Integer,Description="Depth">
##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">
##FORMAT=<ID=AD,Number=R,Type=Integer,Description="Allele depths">
#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tSAMPLE
"""


def generate(folder: Path, genome: int, counts: list[int]) -> None:
    random = np.random.default_rng(0)
    variants = []
    with (folder / "genome.fa").open("wb") as fasta:
        for number, share in enumerate(CONTIG_WEIGHTS / CONTIG_WEIGHTS.sum(), 1):
            length = int(genome * share) // LINE * LINE
            codes = random.integers(0, 4, length, np.uint8)
            variants.append(generate_variants(f"chr{number}", codes, max(counts) * share, random))
            lines = np.full((length // LINE, LINE + 1), ord("\n"), np.uint8)
            lines[:, :LINE] = BASES[codes].reshape(-1, LINE)
            lines[::3, :LINE] |= 32
            lines[: len(lines) // 100, :LINE] = ord("N")
            fasta.write(f">chr{number}\n".encode() + lines.tobytes())
    every = pl.concat(variants)
    for count in counts:
        rows = every[np.linspace(0, every.height - 1, count).astype(int)]
        write_inputs(folder / str(count), rows)


def generate_variants(
    chrom: str, codes: np.ndarray, count: float, random: np.random.Generator
) -> pl.DataFrame:
    after_gap = len(codes) // 100 + LINE
    offsets = np.sort(random.integers(after_gap, len(codes) - LINE, int(count) + 1))
    following = BASES[codes[offsets[:, None] + np.arange(20)]].view("S20").ravel()
    stretch = pl.col("following").cast(pl.String)
    base, longer = stretch.str.head(1), stretch.str.head(pl.col("size"))
    kind = pl.col("kind")
    return pl.DataFrame(
        {
            "pos": offsets + 1,
            "following": following,
            "other": BASES[(codes[offsets] + random.integers(1, 4, len(offsets))) % 4].view("S1"),
            "kind": random.integers(0, 14, len(offsets)),
            "size": 1 + random.geometric(0.3, len(offsets)),
            "af": random.random(len(offsets)).round(4),
        }
    ).select(
        chrom=pl.lit(chrom),
        pos="pos",
        ref=pl.when(kind == 0).then(longer).otherwise(base),
        alt=pl.when(kind == 0)
        .then(base)
        .when(kind == 1)
        .then(longer)
        .otherwise(pl.col("other").cast(pl.String)),
        af="af",
    )


def write_inputs(stem: Path, rows: pl.DataFrame) -> None:
    rows.write_csv(stem.with_suffix(".tsv"), separator="\t")
    records = rows.select(
        pl.format("{}\t{}\t.\t{}\t{}\t50\tPASS\tAF={};DP=31\tGT:AD\t0/1:15,16", *rows.columns)
    )
    plain = stem.with_suffix(".vcf")
    with plain.open("wb") as vcf:
        vcf.write(VCF_HEADER.encode())
        vcf.flush()
        records.write_csv(vcf, include_header=False, quote_style="never")
    pysam.tabix_compress(str(plain), f"{plain}.gz", force=True)
    plain.unlink()


def run_prepare(file: Path, run: Path, shards: int) -> None:
    reference = file.with_name("genome.fa")
    prepared = prepare(
        [file],
        reference,
        run,
        window=8192,
        both_strands=False,
        shards=shards,
        selection=Selection(),
    )
    if prepared.skipped:
        raise SystemExit(f"Every generated variant is scorable, but got {prepared.skipped}")


def run_output(file: Path, run: Path) -> None:
    ids = np.arange(load_manifest(run).prepared.variants)
    ref_score, alt_score = -np.random.default_rng(0).random((2, len(ids)))
    scores = pl.DataFrame({"id": ids, "ref_score": ref_score, "alt_score": alt_score})
    write_output([file], run, scores, run / file.name)


def timed(step: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """Seconds, and the process's peak resident GB."""
    start = time.perf_counter()
    step(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(step: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, step, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--variants", type=int, default=TARGET_VARIANTS)
    parser.add_argument("--genome", type=int, default=3_100_000_000, help="bases")
    parser.add_argument("--shards", type=int, default=50)
    options = parser.parse_args()
    counts = [options.variants // 4, options.variants // 2, options.variants]
    met = True
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = Path(scratch), Path(scratch) / "run"
        measure(generate, folder, options.genome, counts)
        print("| Input | Variants | Prepare | Peak memory | Write `-o` | Peak memory |")
        print("|---|---|---|---|---|---|")
        for suffix in (".vcf.gz", ".tsv"):
            for count in counts:
                file = folder / f"{count}{suffix}"
                seconds, peak = measure(run_prepare, file, run, options.shards)
                writing, writing_peak = measure(run_output, file, run)
                shutil.rmtree(run)
                print(
                    f"| `{suffix}` | {count:,} | {seconds:.1f} s | {peak:.2f} GB "
                    f"| {writing:.1f} s | {writing_peak:.2f} GB |",
                    flush=True,
                )
                if count <= TARGET_VARIANTS:
                    met &= seconds < TARGET_SECONDS and peak < TARGET_GB
    print(f"Under {TARGET_SECONDS} s and {TARGET_GB} GB: {'met' if met else 'NOT met'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
