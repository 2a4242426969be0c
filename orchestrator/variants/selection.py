"""Reads the inputs into one table of rows, and marks those that need no reference to rule out."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants.cells import VARIANT_COLUMNS
from orchestrator.variants.notes import Skip, skip
from orchestrator.variants.regions import in_regions, read_regions
from orchestrator.variants.sources import (
    Source,
    allele_batches,
    check_row_count,
    check_size,
    open_source,
)
from orchestrator.variants.where import Condition


@dataclass(frozen=True)
class Selection:
    regions: Path | None = None
    where: tuple[str, ...] = ()
    include_filtered: bool = False
    allow_mismatch: bool = False
    every: int = 1  # keep each nth row from the first, and leave the others out of every output


def read_rows(
    files: Sequence[Path], selection: Selection
) -> tuple[pl.DataFrame, list[dict[str, int]]]:
    """The rows, and the contig lengths that each file declares.

    The columns are `file`, `chrom`, `pos`, `ref`, `alt` and `skip`.
    """
    check_size(files)
    regions = read_regions(selection.regions) if selection.regions else None
    parts, lengths, total = [], [], 0
    for number, path in enumerate(files):
        source = open_source(path)
        lengths.append(source.contig_lengths)
        for rows in _marked_batches(source, selection, regions):
            total += rows.height
            check_row_count(path, total)
            parts.append(_compact(rows.with_columns(file=pl.lit(number, pl.UInt32))))
    if not total:
        raise InputError(f"There are no variants in {', '.join(map(str, files))}.")
    return pl.concat(parts, rechunk=True), lengths


def _marked_batches(
    source: Source, selection: Selection, regions: pl.DataFrame | None
) -> Iterator[pl.DataFrame]:
    conditions: list[Condition] = []
    for batch in allele_batches(source, selection.every):
        if selection.where and not conditions:
            fields = source.fields(batch)
            conditions = [Condition(text, source.path, fields) for text in selection.where]
        reasons = [_unscorable()]
        if not selection.include_filtered:
            reasons.append(pl.when(source.failed_filter).then(skip(Skip.FILTERED)))
        if regions is not None:
            reasons.append(pl.when(~in_regions(batch, regions)).then(skip(Skip.OUTSIDE_REGIONS)))
        if conditions:
            passes = pl.all_horizontal(pl.lit(condition.test(batch)) for condition in conditions)
            reasons.append(pl.when(~passes).then(skip(Skip.WHERE_FALSE)))
            reasons.append(pl.when(passes.is_null()).then(skip(Skip.WHERE_UNKNOWN)))
        yield batch.select(*VARIANT_COLUMNS, skip=pl.coalesce(reasons))


def _unscorable() -> pl.Expr:
    ref, alt = pl.col("ref"), pl.col("alt")
    bases = r"^([ACGT]+|-)$"
    return (
        pl.when(pl.any_horizontal(pl.col(VARIANT_COLUMNS).is_null()))
        .then(skip(Skip.INCOMPLETE))
        .when(alt.is_in(["<NON_REF>", "<*>"]) & (pl.col("allele") == 0))
        .then(skip(Skip.GVCF_BLOCK))
        .when((alt == ".") | (alt == ref))
        .then(skip(Skip.NO_ALTERNATE))
        .when(alt == "*")
        .then(skip(Skip.OVERLAPPED))
        .when(alt.str.contains(r"[<\[\]]|^\.|\.$"))
        .then(skip(Skip.SYMBOLIC))
        .when(~ref.str.contains(bases) | ~alt.str.contains(bases))
        .then(skip(Skip.NOT_BASES))
    )


def _compact(rows: pl.DataFrame) -> pl.DataFrame:
    """A copy, because a long allele is a view that would keep its whole block of text alive."""
    packed = rows.with_columns(pl.col("chrom").cast(pl.Categorical)).write_ipc(None)
    return pl.read_ipc(io.BytesIO(packed.getvalue()))
