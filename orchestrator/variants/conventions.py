"""Tables that count positions in their own way. Read as they stand, they would be one base off."""

from pathlib import Path

import polars as pl

from orchestrator.variants.cells import VARIANT_ID, refuse_first, typed_position

_SPDI = r"(?i)^N[CGTW]_\d+\.\d+:\d+:[ACGTN]*:[ACGTN]*$"
_VEP_INSERTION = r"_\d+_-/"  # Ensembl names the base after an insertion
_POS, _REF = pl.col("pos"), pl.col("ref")


def split_ids(cell: pl.Expr, spdi: bool) -> pl.Expr:
    """`chrom`, `pos`, `ref` and `alt`, as text. SPDI writes an empty allele as nothing."""
    spelled = cell.str.replace("::", ":-:").str.replace(":$", ":-") if spdi else cell
    return spelled.str.extract_groups(VARIANT_ID).struct.unnest()


def place_ids(path: Path, batch: pl.DataFrame, column: str, spdi: bool) -> pl.DataFrame:
    """With positions from 1, and an insertion after its position."""
    if spdi:
        return batch.with_columns(_POS + (_REF != "-"))
    refuse_first(
        path,
        batch.filter(pl.col(column).str.contains(_SPDI)),
        column,
        "may be SPDI, which counts from 0. If it is, name the column SPDI. If it counts from 1, "
        "write it like NC_000017.10:41276135:T>G",
    )
    return batch.with_columns(_POS - pl.col(column).str.contains(_VEP_INSERTION))


def place_by_ends(path: Path, batch: pl.DataFrame, column: str) -> pl.DataFrame:
    """Where `pos` is a start, the `column` of ends shows how it was counted."""
    end = typed_position(pl.col(column))
    refuse_first(
        path,
        batch.filter(end == _POS + 1, pl.all_horizontal(pl.col("ref", "alt").is_in([*"ACGT"]))),
        "pos",
        "is the start of a single base that ends one further on, so the starts count from 0, as "
        "in BED. Add a column named pos that counts from 1",
    )
    return batch.with_columns(_POS - ((_REF == "-") & (end == _POS - 1)).fill_null(False))
