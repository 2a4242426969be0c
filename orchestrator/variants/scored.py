"""Joins scores to a run's rows, with their notes and calls."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants import store
from orchestrator.variants.calls import DAMAGING, TOLERATED, check_threshold
from orchestrator.variants.cells import VARIANT_COLUMNS
from orchestrator.variants.notes import NOT_SCORED_YET, Flag
from orchestrator.variants.sources import Source, allele_batches


def scored_rows(
    folder: Path, scores: pl.DataFrame, threshold: float | None, margin: float
) -> pl.DataFrame:
    """`file`, then the columns of `scores.tsv`."""
    check_threshold(threshold, margin)
    scores = scores.select(
        pl.col("id").cast(pl.UInt32), pl.col("ref_score", "alt_score").cast(pl.Float64)
    )
    delta = pl.col("alt_score") - pl.col("ref_score")
    remarks = [
        pl.when(pl.col("id").is_not_null() & delta.is_null()).then(pl.lit(NOT_SCORED_YET)),
        pl.col("skip").cast(pl.String),
        *(pl.when(flag.name).then(pl.lit(flag.value)) for flag in Flag),
    ]
    results = {
        "delta": delta,
        "note": pl.concat_str(remarks, separator="; ", ignore_nulls=True).replace("", None),
    }
    if threshold is not None:
        results |= {
            "call": pl.when(delta < threshold)
            .then(pl.lit(DAMAGING))
            .when(delta >= threshold)
            .then(pl.lit(TOLERATED)),
            "borderline": (delta - threshold).abs() <= margin,
        }
    return (
        store.load_rows(folder)
        .with_columns(pl.col("chrom").cast(pl.String))
        .join(scores.lazy(), on="id", how="left", maintain_order="left", validate="m:1")
        .select("file", *VARIANT_COLUMNS, "ref_score", "alt_score", **results)
        .collect()
    )


def reread(
    source: Source, rows: pl.DataFrame, every: int
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """The source's batches once more, each with its share of the file's scored `rows`."""
    done = 0
    for batch in allele_batches(source, every):
        scored = rows.slice(done, batch.height)
        done += batch.height
        if not batch.select(VARIANT_COLUMNS).equals(scored.select(VARIANT_COLUMNS)):
            raise _changed(source.path)
        yield batch, scored
    if done != rows.height:
        raise _changed(source.path)


def _changed(path: Path) -> InputError:
    return InputError(
        f"The variants in {path} have changed since the run began. Put the original file back, "
        "or take the scores from scores.tsv in the run's folder."
    )
