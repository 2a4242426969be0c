"""One name for each contig, however a file spells it."""

import re

import polars as pl

_HUMAN_CHROMOSOMES = [*map(str, range(1, 23)), "X", "Y"]
_ALIASES = {f"NC_{number:06}": name for number, name in enumerate(_HUMAN_CHROMOSOMES, 1)} | {
    "NC_012920": "MT",
    "NC_001807": "MT",
    "M": "MT",
}
_ACCESSION = re.compile(r"(N[CGTWZ]_[A-Z]*\d+)\.\d+", re.IGNORECASE)


def key_of(name: str) -> str:
    """`17` for `17`, `chr17` and any version of `NC_000017`. `MT` for `chrM`."""
    bare = name.strip().upper().removeprefix("CHR")
    if accession := _ACCESSION.fullmatch(bare):
        bare = accession[1]
    return _ALIASES.get(bare, bare)


def contig_key(name: pl.Expr) -> pl.Expr:
    """`key_of` for a column, to join on."""
    return name.cast(pl.String).map_batches(_keys, pl.String, is_elementwise=True)


def is_accession(name: str) -> bool:
    """Whether the name is a RefSeq accession with a version, which fixes the genome build."""
    return bool(_ACCESSION.fullmatch(name))


def _keys(names: pl.Series) -> pl.Series:
    return names.replace({name: key_of(name) for name in names.drop_nulls().unique()})
