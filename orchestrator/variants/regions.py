"""`--regions`: the intervals of a BED file."""

from pathlib import Path

import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants.contigs import contig_key
from orchestrator.variants.files import open_text


def read_regions(path: Path) -> pl.DataFrame:
    """`contig` and `start`, sorted, with `reach`, the furthest end of the intervals so far."""
    intervals: list[tuple[str, int, int]] = []
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            name, start, end, *_ = *line.replace(",", "").split(), "", "", ""
            is_header = not intervals and "start" in start.lower()
            if name in ("", "track", "browser") or name.startswith("#") or is_header:
                continue
            if not (start.isdecimal() and end.isdecimal() and int(start) < int(end) < 2**62):
                raise InputError(
                    f"{path}, line {number}: {line.strip()[:60]!r} is not a BED interval. Give the "
                    "contig, a start counted from 0 and a larger end, separated by tabs."
                )
            intervals.append((name, int(start), int(end)))
    if not intervals:
        raise InputError(f"{path} has no BED intervals.")
    return (
        pl.DataFrame(intervals, schema=["name", "start", "end"], orient="row")
        .with_columns(contig=contig_key(pl.col("name")))
        .sort("start")
        .select("contig", "start", reach=pl.col("end").cum_max().over("contig"))
    )


def in_regions(batch: pl.DataFrame, regions: pl.DataFrame) -> pl.Series:
    """Whether any base of each row's REF lies in an interval."""
    first = pl.col("pos").fill_null(0) - 1
    spans = batch.select(
        contig=contig_key(pl.col("chrom")),
        first=first,
        last=first + pl.col("ref").str.len_bytes().fill_null(1) - 1,
    ).with_row_index()
    nearest = spans.sort("last").join_asof(
        regions, left_on="last", right_on="start", by="contig", check_sortedness=False
    )
    return nearest.sort("index").select(pl.col("reach").fill_null(-1) > pl.col("first")).to_series()
