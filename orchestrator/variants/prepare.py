"""From the user's files to checked, normalised, numbered variants, before any money is spent."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants import store
from orchestrator.variants.alleles import has_unknown_bases, place
from orchestrator.variants.builds import BuildCheck
from orchestrator.variants.contigs import key_of
from orchestrator.variants.files import open_bytes
from orchestrator.variants.notes import SKIP_TYPE, Flag, Skip, skip
from orchestrator.variants.prepared import Prepared
from orchestrator.variants.reference import Piece, Reference
from orchestrator.variants.selection import Selection, read_rows
from orchestrator.variants.shards import ShardWriter

__all__ = ["Selection", "prepare"]

_WINDOW_FLAGS = [Flag.UNKNOWN_BASES.name, Flag.SHORT_WINDOW.name]
_OUTCOME = pl.Schema({"index": pl.UInt32(), "skip": SKIP_TYPE, "id": pl.UInt32()})
_OUTCOME.update(dict.fromkeys(_WINDOW_FLAGS, pl.Boolean()))
_HINTS = {
    Skip.FILTERED: " Pass --include-filtered to score rows that failed a filter.",
    Skip.REGION_EDGE: " Give a longer reference region, or a shorter --window.",
}


def prepare(
    files: Sequence[Path],
    reference: Path,
    folder: Path,
    *,
    window: int,
    both_strands: bool,
    shards: int,
    selection: Selection,
) -> Prepared:
    """Writes into `folder` a spans file for each shard, and the table that ties rows to ids."""
    with open_bytes(reference):
        pass  # A mistyped path should not wait for millions of rows to be read.
    rows, lengths = read_rows(files, selection)
    fasta = Reference(reference)
    check = None if selection.allow_mismatch else BuildCheck(files, rows, lengths, fasta)
    folder.mkdir(parents=True, exist_ok=True)
    writer = ShardWriter(folder, window)
    try:
        by_contig = _candidates_by_contig(rows)
        outcomes = []
        for piece in fasta.pieces(by_contig):
            inside = _inside(by_contig[piece.contig], piece)
            if check:
                check.check_contig(piece)
            if inside.is_empty():
                continue
            placed = place(rows[inside].with_columns(inside), piece, window, both_strands)
            if check:
                check.keep_examples(piece, placed)
            outcomes.append(_number(placed, piece, writer, window, both_strands))
        rows = _with_outcomes(rows, outcomes)
        if check:
            check.check_rows(rows)
        skipped = dict(rows["skip"].drop_nulls().value_counts().sort("skip").iter_rows())
        if not writer.variants:
            raise _nothing_to_score(skipped)
        written = writer.finish(shards)
    finally:
        writer.discard_scratch()
    prepared = Prepared(
        rows=rows.height,
        variants=writer.variants,
        sites=sum(shard.sites for shard in written),
        skipped=skipped,
        flagged={flag.value: count for flag in Flag if (count := int(rows[flag.name].sum()))},
        shards=written,
    )
    store.save(
        folder, store.Manifest(window=window, every=selection.every, prepared=prepared), rows
    )
    return prepared


def _candidates_by_contig(rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """The `index` and `pos`, by position, of the rows that nothing has ruled out yet."""
    candidates = rows.with_row_index().lazy().filter(pl.col("skip").is_null())
    by_name = candidates.select("index", "pos", "chrom").collect()
    spellings = by_name.partition_by("chrom", as_dict=True, include_key=False)
    parts: dict[str, list[pl.DataFrame]] = {}
    for (name,), part in spellings.items():
        parts.setdefault(key_of(name), []).append(part)
    return {key: pl.concat(frames).sort("pos") for key, frames in parts.items()}


def _inside(candidates: pl.DataFrame, piece: Piece) -> pl.Series:
    first, end = np.searchsorted(candidates["pos"].to_numpy(), [piece.start + 1, piece.end + 1])
    return candidates["index"][first:end]


def _number(
    placed: pl.DataFrame, piece: Piece, writer: ShardWriter, window: int, both_strands: bool
) -> pl.DataFrame:
    """Gives the piece's distinct variants the next ids, and hands them to the writer."""
    spelling = ["offset", "ref", "alt"]
    scorable = placed.filter(pl.col("skip").is_null()).sort(spelling)
    scorable = scorable.with_columns(
        has_unknown_bases(scorable, piece, window, both_strands).alias(Flag.UNKNOWN_BASES.name),
        id=pl.struct(spelling).rle_id().cast(pl.UInt32) + writer.variants,
    )
    writer.add(piece.sequence, scorable.unique("id", maintain_order=True))
    skipped = placed.filter(pl.col("skip").is_not_null()).select("index", "skip")
    return pl.concat([scorable.select(_OUTCOME.names()), skipped], how="diagonal")


def _with_outcomes(rows: pl.DataFrame, outcomes: list[pl.DataFrame]) -> pl.DataFrame:
    """Rows that no piece of the reference held lie outside it."""
    found = pl.concat([pl.DataFrame(schema=_OUTCOME), *outcomes], rechunk=True)
    places = pl.repeat(None, rows.height, dtype=pl.UInt32, eager=True)
    aligned = found[places.scatter(found["index"], np.arange(found.height, dtype=np.uint32))]
    unplaced = pl.when(aligned["index"].is_null()).then(skip(Skip.OUTSIDE_REFERENCE))
    return rows.with_columns(
        aligned["id"],
        *(aligned[flag].fill_null(False) for flag in _WINDOW_FLAGS),
        (pl.col("ref").eq_missing("-") & aligned["id"].is_not_null()).alias(Flag.UNANCHORED.name),
        skip=pl.coalesce("skip", aligned["skip"], unplaced),
    )


def _nothing_to_score(skipped: dict[str, int]) -> InputError:
    reasons = "; ".join(f"{reason} ({count:,})" for reason, count in skipped.items())
    hints = "".join(hint for reason, hint in _HINTS.items() if reason in skipped)
    return InputError(f"No variant can be scored. Rows by reason: {reasons}.{hints}")
