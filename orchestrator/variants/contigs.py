"""One name for each contig, however a file spells it."""

from collections.abc import Iterable

import polars as pl

_HUMAN_CHROMOSOMES = [*map(str, range(1, 23)), "X", "Y"]
_ALIASES = {f"NC_{number:06}": name for number, name in enumerate(_HUMAN_CHROMOSOMES, 1)} | {
    "NC_012920": "MT",
    "NC_001807": "MT",
    "M": "MT",
}
_ACCESSION = r"^(N[CGTWZ]_[A-Z]*\d+)\.\d+$"


def contig_key(name: pl.Expr) -> pl.Expr:
    """`17` for `17`, `chr17` and any version of `NC_000017`. `MT` for `chrM`."""
    bare = name.cast(pl.String).str.strip_chars().str.to_uppercase().str.strip_prefix("CHR")
    return bare.str.replace(_ACCESSION, "${1}").replace(_ALIASES)


def contig_keys(names: Iterable[str]) -> list[str]:
    return (
        pl.select(contig_key(pl.lit(pl.Series(list(names), dtype=pl.String)))).to_series().to_list()
    )


def is_accession(name: pl.Expr) -> pl.Expr:
    """Whether the name is a RefSeq accession with a version, which fixes the genome build."""
    return name.str.to_uppercase().str.contains(_ACCESSION)
