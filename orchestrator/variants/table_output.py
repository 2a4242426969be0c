"""Scored variants as TSV or CSV that a spreadsheet can open safely."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from orchestrator.variants.headers import distinct_names
from orchestrator.variants.notes import CAVEAT, METHOD_COLUMN
from orchestrator.variants.scored import reread
from orchestrator.variants.sources import Source
from orchestrator.variants.writing import writing

_FORMULA = r"^\s*[=+\-@]"
_HARMLESS = r"^[+-]([\d.,]*\d([eE][+-]?\d+)?%?)?$"  # a number, or a sign alone


def _as_text(cell: pl.Expr) -> pl.Expr:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    runs = cell.str.contains(_FORMULA) & ~cell.str.contains(_HARMLESS)
    return pl.when(runs).then("'" + cell).otherwise(cell)


def write_table(path: Path, batches: Iterable[pl.DataFrame]) -> None:
    separator = "," if path.name.lower().endswith((".csv", ".csv.gz", ".csv.bgz")) else "\t"
    with writing(path) as output:
        for number, batch in enumerate(batches):
            text = io.BytesIO()
            if number == 0:
                header = pl.DataFrame([batch.columns], orient="row")
                _guarded(header).write_csv(text, separator=separator, include_header=False)
            _guarded(batch).write_csv(text, separator=separator, include_header=False)
            output.write(text.getvalue())


def with_other_columns(
    inputs: Sequence[tuple[Source, pl.DataFrame]], every: int, method: str | None
) -> Iterator[pl.DataFrame]:
    """Each source's scored rows, what they are, the file if there are several, and the rest."""
    labels = ["caveat"]
    if method:
        labels.append(METHOD_COLUMN)
    if len(inputs) > 1:
        labels.append("file")
    theirs = list(dict.fromkeys(name for source, _ in inputs for name in source.other_names))
    ours = [*inputs[0][1].columns, *labels]
    renamed = dict(zip(theirs, distinct_names(theirs, ours), strict=True))
    if all(rows.is_empty() for _, rows in inputs):
        yield inputs[0][1]
    for source, rows in inputs:
        values = {"caveat": CAVEAT, METHOD_COLUMN: method, "file": str(source.path)}
        constants = {label: pl.lit(values[label]) for label in labels}
        for batch, scored in reread(source, rows, every):
            own = source.other_columns(batch)
            empty = pl.Series(dtype=pl.String).extend_constant(None, batch.height)
            cells = [own.get(header, empty).alias(name) for header, name in renamed.items()]
            yield scored.with_columns(**constants).hstack(cells)


def _guarded(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(_as_text(pl.col(pl.String)).name.keep())
