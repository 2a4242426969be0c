"""Finds a table's header row, and the columns that hold the variant."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.variants.cells import VARIANT_COLUMNS, VARIANT_ID, VARIANT_LIKE

# Best first, spelled as `_plain` leaves them.
_NAMES = {
    "chrom": "chrom chromosome chr contig seqnames chromosomename chrname",
    "pos": "positionvcf genomicposition pos position start startposition startpos bp coordinate",
    "ref": "referenceallelevcf ref refallele referenceallele refbase referencebase reference",
    "alt": "alternateallelevcf alt altallele alternateallele alternativeallele altbase "
    "alternatebase tumorseqallele2 variantallele alternate alternative obs",
}
_ID_NAMES = {"id", "variant", "variantid", "varid", "snp", "uploadedvariation", "hgvsg"}
_END_NAMES = {"end", "endposition", "endpos", "stop"}
_BARE_VARIANT = re.compile(r"(?i)[\w.]+\t\d[\d,.]*\t([ACGTN]+|-)\t([ACGTN,]+|-)")
_VARIANT_ID = re.compile(VARIANT_ID)
_MISTYPED_ID = re.compile(rf"\d{{3}}|{VARIANT_LIKE}")

Rows = Sequence[Sequence[str]]


class Layout(NamedTuple):
    first_row: int  # of data, from 0
    header: Sequence[str]
    columns: dict[str, int]  # chrom, pos, ref and alt; or id

    def holds_variant(self, row: Sequence[str]) -> bool:
        cells = {role: row[at].strip() for role, at in self.columns.items() if at < len(row)}
        if "id" in cells:
            return bool(_VARIANT_ID.match(cells["id"][:500]))
        return bool(_BARE_VARIANT.match("\t".join(cells.get(role, "") for role in VARIANT_COLUMNS)))

    @property
    def is_spdi(self) -> bool:
        return "id" in self.columns and "spdi" in self.header[self.columns["id"]].lower()

    @property
    def end_column(self) -> int | None:
        """The column that goes with `pos`, if that is a start."""
        names = [_plain(name) for name in self.header]
        if "pos" not in self.columns or not names[self.columns["pos"]].startswith("start"):
            return None
        return next((index for index, name in enumerate(names) if name in _END_NAMES), None)


def named_layout(path: Path, rows: Rows) -> Layout | None:
    for number, row in enumerate(rows):
        matches = _matches(row)
        if len(matches) < len(VARIANT_COLUMNS):
            continue
        for role, (first, *rivals) in matches.items():
            if rivals:
                raise InputError(
                    f"{path}: both {row[first]!r} and {row[rivals[0]]!r} could be the {role} "
                    "column. Rename or remove the one that does not go with your reference."
                )
        layout = Layout(number + 1, row, {role: found[0] for role, found in matches.items()})
        if any(map(layout.holds_variant, rows[:number])):
            raise InputError(
                f"{path} has variants above its header, which is row {number + 1}. Was it sorted "
                "with them? Move the header to the top."
            )
        return layout
    return None


def inferred_layout(path: Path, rows: Rows) -> Layout | None:
    """A column of ids under any header or none, or four bare columns."""
    width = max(map(len, rows), default=0)
    filled = [number for number, row in enumerate(rows) if any(row)]
    for place, number in enumerate(filled):
        row = rows[number]
        if not place and _BARE_VARIANT.fullmatch("\t".join(row[:4])):
            header = VARIANT_COLUMNS + [""] * (width - 4)
            return Layout(number, header, {role: header.index(role) for role in VARIANT_COLUMNS})
        if (column := _id_column(path, row)) is None:
            continue
        above = {n: rows[n][column] for n in filled[:place] if column < len(rows[n])}
        named = [n for n, cell in above.items() if _plain(cell) in _ID_NAMES]
        wordy = [n for n, cell in above.items() if cell and not _MISTYPED_ID.search(cell)]
        if headers := named or wordy:
            return Layout(headers[-1] + 1, rows[headers[-1]], {"id": column})
        header = ["id" if index == column else "" for index in range(width)]
        return Layout(filled[0], header, {"id": column})
    return None


def no_layout(path: Path, rows: Iterable[Sequence[str]]) -> InputError:
    nearest = max(map(_matches, rows), key=len, default={})
    lacking = " or ".join(role for role in VARIANT_COLUMNS if role not in nearest)
    problem = f"has no {lacking} column" if nearest else "has no variants in a known layout"
    return InputError(
        f"{path} {problem}. A table needs a header row with chrom, pos, ref and "
        "alt, or a column of ids like chr17:41276135:T>G."
    )


def distinct_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """The names, with `_2`, `_3` and so on added to any that is already in use."""
    used, result = set(taken), []
    for name in names:
        candidate, copy = name, 1
        while candidate in used:
            copy += 1
            candidate = f"{name}_{copy}"
        used.add(candidate)
        result.append(candidate)
    return result


def _id_column(path: Path, row: Sequence[str]) -> int | None:
    ids = {index: id for index, cell in enumerate(row) if (id := _VARIANT_ID.match(cell[:500]))}
    if len({id["pos"] for id in ids.values()}) > 1:
        raise InputError(
            f"{path}: any of {', '.join(repr(row[index]) for index in ids)} could be the variant "
            "of their row. Keep only the column that goes with your reference."
        )
    return min(ids, default=None)


def _matches(row: Sequence[str]) -> dict[str, list[int]]:
    """For each role, the columns that bear its best name."""
    plain = [_plain(cell) for cell in row]
    best = {role: [n for n in names.split() if n in plain] for role, names in _NAMES.items()}
    return {
        role: [index for index, name in enumerate(plain) if name == names[0]]
        for role, names in best.items()
        if names
    }


def _plain(name: str) -> str:
    return re.sub(r"\(.*?\)|hg\d\d|grch\d\d|b3[78]|[\W_]", "", name[:100].lower())
