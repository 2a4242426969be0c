"""The few rows that matter from a genome-wide, tabix-indexed file."""

import struct
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import polars as pl
import pysam

from orchestrator.errors import InputError
from orchestrator.variants.contigs import key_of
from orchestrator.variants.files import damaged, open_bytes, open_text
from orchestrator.variants.vcf import quiet_htslib

_NEAR = 200  # reading this many bases through is quicker than seeking again
_VCF, _ZERO_BASED = 2, 0x10000  # in an index's `format` field


def index_of(path: Path) -> Path | None:
    indexes = (path.with_name(path.name + ending) for ending in (".tbi", ".csi"))
    return None if path.suffix == ".bcf" else next(filter(Path.is_file, indexes), None)


def extract(path: Path, index: Path, variants: pl.DataFrame, target: Path) -> int:
    """Writes the header and the rows at the variants' positions. Returns how many rows."""
    rows = 0
    try:
        # Absolute, because htslib would treat some names as URLs.
        with (
            quiet_htslib(),
            pysam.TabixFile(
                str(path.absolute()), index=str(index.absolute()), encoding="utf-8"
            ) as file,
            target.open("w", encoding="utf-8") as output,
        ):
            header, position_column = _header(path, index)
            output.writelines(header)
            for line in _lines(file, position_column, variants):
                rows += 1
                output.write(f"{line}\n")
    except (OSError, ValueError, IndexError, struct.error) as error:
        raise damaged(path, error) from error
    return rows


def _header(path: Path, index: Path) -> tuple[list[str], int]:
    with open_bytes(index) as stream:
        start = 8 if index.suffix == ".tbi" else 16
        kind, contig, position, _, mark, skip = struct.unpack_from("<6i", stream.read(40), start)
    if kind & _ZERO_BASED:
        raise InputError(f"{path} is indexed as BED, from 0. Give a table with positions from 1.")
    with open_text(path) as text:
        lines = [*islice(text, skip), *takewhile(lambda line: line.startswith(chr(mark)), text)]
    if not lines:
        raise InputError(f"{path} has no header line. Add one that starts with #, and index again.")
    if kind == _VCF:
        return lines, position - 1
    # REVEL and dbNSFP give positions in several builds. The index says which one is meant.
    names = [
        f"other {name}" if name.lower().startswith(("hg", "grch")) else name
        for name in lines[-1].lstrip("#").rstrip("\r\n").split("\t")
    ]
    names[contig - 1], names[position - 1] = "chrom", "pos"
    return ["\t".join(names) + "\n"], position - 1


def _lines(file: pysam.TabixFile, position_column: int, variants: pl.DataFrame) -> Iterator[str]:
    spelling = {key_of(name): name for name in file.contigs}
    sites = variants.select("chrom", "pos").unique().sort("chrom", "pos")
    stretches = (
        sites.filter(pl.col("chrom").is_in(list(spelling)), pl.col("pos").is_between(1, 2**31 - 1))
        .group_by("chrom", stretch=(pl.col("pos").diff() > _NEAR).fill_null(False).cum_sum())
        .agg("pos")
        .sort("chrom", "stretch")
    )
    for contig, _, positions in stretches.iter_rows():
        wanted = set(positions)
        for line in file.fetch(spelling[contig], positions[0] - 1, positions[-1]):
            if int(line.split("\t", position_column + 1)[position_column]) in wanted:
                yield line
