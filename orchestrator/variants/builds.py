"""Stops a run whose variants and reference are not from one genome build.

A quarter of SNVs match any reference by chance, so a wrong build would otherwise give scores.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants.contigs import is_accession, key_of
from orchestrator.variants.notes import Skip
from orchestrator.variants.reference import Piece, Reference

MOST_MISMATCHED = 0.02
_EXAMPLES = 3
_ADVICE = (
    "Wrong genome build? Give the reference that the variants were called against, with positions "
    "from 1 and alleles on the plus strand, or pass --allow-mismatch to score the rows that match."
)


class BuildCheck:
    """Judges each file alone, so that a large good file cannot hide a small wrong one."""

    def __init__(
        self,
        files: Sequence[Path],
        rows: pl.DataFrame,
        lengths: Sequence[dict[str, int]],
        reference: Reference,
    ) -> None:
        self._files, self._rows, self._reference = files, rows, reference
        self._found: dict[int, str] = {}  # what the reference has at some mismatched rows
        self._extents: dict[str, list[str]] = defaultdict(list)
        self._lengths = [{key_of(name): bases for name, bases in of.items()} for of in lengths]
        self._uses: dict[str, list[tuple[int, str]]] = defaultdict(list)
        uses = rows.lazy().filter(pl.col("skip").is_null()).select("file", "chrom")
        for file, name in uses.unique(maintain_order=True).collect().iter_rows():
            self._uses[key_of(name)].append((file, name))

    def check_contig(self, piece: Piece) -> None:
        """Compares the lengths and accessions that the files give the piece's contig."""
        self._extents[piece.contig].append(f"{piece.name}:{piece.start + 1}-{piece.end}")
        accessions = []
        for file, name in self._uses[piece.contig]:
            length = self._lengths[file].get(piece.contig)
            if length and (length != piece.end if piece.whole else length < piece.end):
                raise InputError(
                    f"{self._files[file]} declares {length:,} bases for {name}, but in "
                    f"{self._reference.path} it runs to {piece.end:,}. {_ADVICE}"
                )
            if is_accession(name):
                accessions.append((self._files[file], name))
        if is_accession(piece.name):
            accessions.append((self._reference.path, piece.name))
        for (path, name), (other_path, other_name) in pairwise(accessions):
            if name.upper() != other_name.upper():
                raise InputError(f"{path} has {name}, but {other_path} has {other_name}. {_ADVICE}")

    def keep_examples(self, piece: Piece, placed: pl.DataFrame) -> None:
        mismatched = placed.filter(pl.col("skip") == Skip.MISMATCH.value)["index"].sort()
        examples = self._rows[mismatched].with_columns(mismatched).group_by("file").head(_EXAMPLES)
        for index, pos, ref in examples.select("index", "pos", "ref").iter_rows():
            offset = pos - 1 - piece.start
            self._found[index] = piece.sequence[offset : offset + len(ref)].decode()

    def check_rows(self, finished: pl.DataFrame) -> None:
        """Compares the share of bad rows with the limit, once every row has its final reason."""
        checked = self._rows.with_columns(final=finished["skip"]).with_row_index().lazy()
        checked = checked.filter(pl.col("skip").is_null())
        is_bad = pl.col("final").is_in([Skip.MISMATCH.value, Skip.OUTSIDE_REFERENCE.value])
        counts = checked.group_by("file").agg(bad=is_bad.sum(), total=pl.len()).sort("file")
        for file, bad, total in counts.collect().iter_rows():
            if bad > MOST_MISMATCHED * total:
                examples = checked.filter(is_bad, pl.col("file") == file).head(_EXAMPLES).collect()
                lines = map(self._describe, examples.iter_rows(named=True))
                described = "".join(
                    f"  {line.encode('unicode_escape').decode()}\n" for line in lines
                )
                raise InputError(
                    f"{bad:,} of {total:,} variants in {self._files[file]} ({bad / total:.1%}) "
                    f"mismatch or lie outside {self._reference.path}:\n{described}{_ADVICE}"
                )

    def _describe(self, row: dict[str, Any]) -> str:
        variant = f"{row['chrom']!s:.40}:{row['pos']} {row['ref']!s:.20}>{row['alt']!s:.20}"
        if (index := row["index"]) in self._found:
            return f"{variant}: the reference has {self._found[index]:.20}"
        names = self._extents[key_of(str(row["chrom"]))] or self._reference.names
        listed = ", ".join(names[:_EXAMPLES]) + (", ..." if len(names) > _EXAMPLES else "")
        return f"{variant}: outside the reference, which has {listed:.100}"
