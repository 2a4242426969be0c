"""What a row's note can say. VCF output turns spaces into underscores, so use no punctuation."""

from enum import StrEnum

import polars as pl

LONGEST_CHANGE = 50


class Skip(StrEnum):
    """Why a row has no score."""

    INCOMPLETE = "no position or allele"
    GVCF_BLOCK = "gVCF block"
    NO_ALTERNATE = "no alternate allele"
    SYMBOLIC = "symbolic allele"
    OVERLAPPED = "* allele"
    NOT_BASES = "allele is not ACGT"
    FILTERED = "failed FILTER"
    OUTSIDE_REGIONS = "outside --regions"
    WHERE_FALSE = "excluded by --where"
    WHERE_UNKNOWN = "no value for --where"
    OUTSIDE_REFERENCE = "outside the reference"
    MISMATCH = "reference mismatch"
    TOO_LONG = f"change over {LONGEST_CHANGE} bases"
    REGION_EDGE = "window crosses the edge of the reference region"
    TINY_CONTIG = "contig too short to score"


class Flag(StrEnum):
    """Why a row's score deserves a second look."""

    UNKNOWN_BASES = "N in window"
    SHORT_WINDOW = "window cut short by contig end"
    UNANCHORED = "insertion placed after pos"


NOT_SCORED_YET = "not scored yet"
CAVEAT = "uncalibrated rank, not a diagnosis"
METHOD_COLUMN, METHOD_LINE = "scored_with", "##EVO2_SCORED_WITH="
SKIP_TYPE = pl.Enum([reason.value for reason in Skip])


def skip(reason: Skip) -> pl.Expr:
    return pl.lit(reason.value, SKIP_TYPE)
