"""Checks variants against a piece of reference, and gives each its one normal spelling."""

import re

import numpy as np
import polars as pl

from orchestrator.variants.notes import LONGEST_CHANGE, SKIP_TYPE, Flag, Skip, skip
from orchestrator.variants.reference import Piece
from workloads.windows import LONGEST_SHIFT

_KNOWN_BASE = re.compile(b"[ACGT]")
_OFFSET, _REF, _ALT = pl.col("offset"), pl.col("ref"), pl.col("alt")


def place(rows: pl.DataFrame, piece: Piece, window: int, both_strands: bool) -> pl.DataFrame:
    """From `index`, `pos`, `ref` and `alt` to `index`, `offset`, `ref`, `alt`, `skip` and flags."""
    rows = rows.select("index", offset=pl.col("pos") - 1 - piece.start, ref=_REF, alt=_ALT)
    is_snv = (
        (_REF.str.len_bytes() == 1) & (_ALT.str.len_bytes() == 1) & (_REF != "-") & (_ALT != "-")
    )
    placed = pl.concat(
        [_place_snvs(rows.filter(is_snv), piece), _place_others(rows.filter(~is_snv), piece)]
    )
    start, end = _window_bounds(window, both_strands)
    off_left, off_right = start < 0, end > len(piece.sequence)
    crosses_edge = pl.lit(not piece.whole) & (off_right | (off_left & (piece.start > 0)))
    remaining = len(piece.sequence) + _ALT.str.len_bytes().cast(pl.Int64) - _REF.str.len_bytes()
    reasons = [
        pl.when(crosses_edge).then(skip(Skip.REGION_EDGE)),
        pl.when(remaining.clip(upper_bound=len(piece.sequence)) < 2).then(skip(Skip.TINY_CONTIG)),
    ]
    return placed.with_columns(
        (off_left | off_right).alias(Flag.SHORT_WINDOW.name),
        skip=pl.coalesce("skip", *reasons),
    )


def has_unknown_bases(
    placed: pl.DataFrame, piece: Piece, window: int, both_strands: bool
) -> pl.Series:
    starts, ends = [], []  # of the runs of N
    at = 0
    while (start := piece.sequence.find(b"N", at)) >= 0:
        known = _KNOWN_BASE.search(piece.sequence, start)
        at = known.start() if known else len(piece.sequence)
        starts.append(start)
        ends.append(at)
    start_at, end_at = _window_bounds(window, both_strands)
    left, right = (edge.to_numpy() for edge in placed.select(left=start_at, right=end_at))
    return pl.Series(np.searchsorted(starts, right) > np.searchsorted(ends, left, side="right"))


def _window_bounds(window: int, both_strands: bool) -> tuple[pl.Expr, pl.Expr]:
    """The offsets between which a variant's windows read the reference."""
    ref_length = _REF.str.len_bytes().cast(pl.Int64)
    deleted = (ref_length - _ALT.str.len_bytes()).clip(lower_bound=0)
    # The other strand aligns an indel to its own left, which may be further along a repeat.
    mirrored = ref_length + (ref_length != _ALT.str.len_bytes()) * LONGEST_SHIFT
    half = window // 2
    return _OFFSET - half, _OFFSET + half + (mirrored if both_strands else deleted)


def normalise(sequence: bytearray, offset: int, ref: bytes, alt: bytes) -> tuple[int, bytes, bytes]:
    """The leftmost, shortest spelling in which neither allele is empty, as VCF tools write it."""
    while True:
        if ref and alt and ref[-1] == alt[-1]:
            ref, alt = ref[:-1], alt[:-1]
        elif ref and alt:
            break
        elif offset == 0:  # nothing to the left, so the anchor is the base after
            anchor = bytes(sequence[len(ref) : len(ref) + 1])
            return 0, ref + anchor, alt + anchor
        else:
            offset -= 1
            anchor = bytes(sequence[offset : offset + 1])
            ref, alt = anchor + ref, anchor + alt
    shared, most = 0, min(len(ref), len(alt)) - 1
    while shared < most and ref[shared] == alt[shared]:
        shared += 1
    return offset + shared, ref[shared:], alt[shared:]


def _place_snvs(rows: pl.DataFrame, piece: Piece) -> pl.DataFrame:
    found = np.frombuffer(piece.sequence, np.uint8)[rows["offset"].to_numpy()]
    given = np.frombuffer(rows["ref"].str.join().item().encode(), np.uint8)
    return rows.with_columns(skip=pl.when(pl.Series(found != given)).then(skip(Skip.MISMATCH)))


def _place_others(rows: pl.DataFrame, piece: Piece) -> pl.DataFrame:
    # A table's `-` is an empty allele. MAF and ANNOVAR put such an insertion after `pos`.
    spelled = rows.select(
        _OFFSET + (_REF == "-"), pl.col("ref", "alt").replace("-", "").cast(pl.Binary)
    )
    placed = pl.DataFrame(
        [_place_one(piece.sequence, *row) for row in spelled.iter_rows()],
        schema={"offset": pl.Int64, "ref": pl.String, "alt": pl.String, "skip": pl.String},
        orient="row",
    )
    return placed.select(rows["index"], "offset", "ref", "alt", pl.col("skip").cast(SKIP_TYPE))


def _place_one(
    sequence: bytearray, offset: int, ref: bytes, alt: bytes
) -> tuple[int, str, str, str | None]:
    if offset + len(ref) > len(sequence):
        return offset, "", "", Skip.OUTSIDE_REFERENCE.value
    if not sequence.startswith(ref, offset):
        return offset, "", "", Skip.MISMATCH.value
    if abs(len(ref) - len(alt)) <= LONGEST_CHANGE:
        offset, ref, alt = normalise(sequence, offset, ref, alt)
    anchored = ref[:1] == alt[:1] or ref[-1:] == alt[-1:]
    if max(len(ref), len(alt)) - anchored > LONGEST_CHANGE:
        return offset, "", "", Skip.TOO_LONG.value
    return offset, ref.decode(), alt.decode(), None
