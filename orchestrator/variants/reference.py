"""Reads a FASTA from start to end, so it needs no index and may be any kind of gzip."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.variants.contigs import key_of
from orchestrator.variants.files import open_bytes

_READ_BYTES = 1 << 20
_BASES = bytes(byte & ~32 if byte in b"ACGTacgt" else ord("N") for byte in range(256))
_SPAN = r"(?P<name>\S+):(?P<first>\d[\d,]*)-(?P<last>\d[\d,]*)"
_REGION_HEADERS = [
    re.compile(rf"^{_SPAN}(\s|$)"),
    re.compile(rf"\srange={_SPAN}"),
    re.compile(r"^chromosome:[^:]*:(?P<name>[^:]+):(?P<first>\d+):(?P<last>\d+):1$"),
]
_ENSEMBL_HEADER = re.compile(r"\schromosome:[^:]*:[^:]+:(\d+):(\d+):1")


@dataclass
class Piece:
    """A whole contig, or a region of one."""

    name: str
    contig: str  # its key
    start: int  # from 0
    sequence: bytearray  # A, C, G, T and N
    whole: bool

    @property
    def end(self) -> int:
        return self.start + len(self.sequence)


class Reference:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []  # of the records read so far

    def pieces(self, contigs: Collection[str]) -> Iterator[Piece]:
        """Those on `contigs`, none overlapping. A whole contig is emptied when the next is read."""
        wanted = set(contigs)
        regions: dict[str, list[Piece]] = defaultdict(list)
        for piece in self._records(wanted):
            if piece.whole:
                wanted.remove(piece.contig)
                regions.pop(piece.contig, None)
                yield piece
                piece.sequence.clear()
                if not wanted:
                    break
            else:
                regions[piece.contig].append(piece)
        for pieces in regions.values():
            yield from _merged(pieces)

    def _records(self, wanted: Collection[str]) -> Iterator[Piece]:
        header, contig, sequence = "", None, bytearray()
        for is_header, text in self._chunks():
            if not is_header:
                if contig:
                    sequence += text.translate(_BASES, b" \t\r\n")
                continue
            if contig:
                yield self._piece(header, contig, sequence)
            header, sequence = text.decode(errors="replace").strip(), bytearray()
            self.names.append(header.split()[0] if header else "")
            key = key_of(_contig_name(header))
            contig = key if key in wanted else None
        if contig:
            yield self._piece(header, contig, sequence)

    def _chunks(self) -> Iterator[tuple[bool, bytes]]:
        """Header lines (True), and the text between them (False)."""
        with open_bytes(self.path) as stream:
            block = stream.read(_READ_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
            if not block.startswith(b">"):
                raise InputError(
                    f"{self.path} is not a FASTA file, plain or gzip: it does not start with '>'."
                )
            while block:
                at = 0
                while (mark := block.find(b">", at)) >= 0:
                    yield False, block[at:mark]
                    if (at := block.find(b"\n", mark)) < 0:
                        at = len(block)
                        yield True, block[mark + 1 :] + stream.readline(_READ_BYTES)
                    else:
                        yield True, block[mark + 1 : at]
                yield False, block[at:]
                block = stream.read(_READ_BYTES)

    def _piece(self, header: str, contig: str, sequence: bytearray) -> Piece:
        name, length = _contig_name(header), len(sequence)
        if region := _region(header):
            first, last = (int(region[edge].replace(",", "")) for edge in ("first", "last"))
            # samtools counts the start from 1 and bedtools from 0; the length tells which.
            if length not in (last - first + 1, last - first) or length > last:
                raise InputError(
                    f"{self.path}: the header {header[:80]!r} promises {last - first + 1:,} bases, "
                    f"but {length:,} follow. Correct the header, or fetch the region again."
                )
            return Piece(name, contig, last - length, sequence, whole=False)
        if ensembl := _ENSEMBL_HEADER.search(header):
            first, last = map(int, ensembl.groups())
            if first > 1 and length == last - first + 1:
                return Piece(name, contig, first - 1, sequence, whole=False)
        return Piece(name, contig, 0, sequence, whole=True)


def _region(header: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(header) for pattern in _REGION_HEADERS)), None)


def _contig_name(header: str) -> str:
    region = _region(header)
    name = region["name"] if region else (header.split() or [""])[0]
    older_ncbi = re.search(r"\bref\|([^|]+)", name)
    return older_ncbi[1] if older_ncbi else name


def _merged(regions: list[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for region in sorted(regions, key=lambda region: region.start):
        if merged and region.start <= merged[-1].end:
            merged[-1].sequence += region.sequence[merged[-1].end - region.start :]
        else:
            merged.append(region)
    return merged
