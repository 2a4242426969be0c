"""The input VCF again, with the scores in INFO and all else as it was."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from pysam import bcftools

from orchestrator.errors import InputError
from orchestrator.files import replacing
from orchestrator.variants.notes import CAVEAT, METHOD_LINE
from orchestrator.variants.scored import reread
from orchestrator.variants.vcf import FIXED_COLUMNS, Vcf, declared, htslib_reading
from orchestrator.variants.writing import writing

# For each column of scores.tsv: the INFO field, its type and its description.
_FIELDS = {
    "delta": ("EVO2_DELTA", "Float", f"EVO2_ALT - EVO2_REF; lower is more damaging; an {CAVEAT}"),
    "ref_score": ("EVO2_REF", "Float", "Evo 2 mean log-probability of the reference window"),
    "alt_score": ("EVO2_ALT", "Float", "Evo 2 mean log-probability of the alternate window"),
    "note": ("EVO2_NOTE", "String", "Why the allele has no score, or flags on its score"),
    "call": ("EVO2_CALL", "String", "damaging if EVO2_DELTA < {threshold}; not a diagnosis"),
    "borderline": (
        "EVO2_BORDERLINE",
        "Integer",
        "1 if EVO2_DELTA is within {margin} of {threshold}",
    ),
}
_OURS = "|".join(name for name, _, _ in _FIELDS.values())


def write_vcf(
    path: Path, source: Vcf, rows: pl.DataFrame, every: int, definitions: list[str]
) -> None:
    as_bcf = path.suffix.lower() == ".bcf"
    original = complete_header(source.path) if as_bcf else source.header

    def write_text(target: Path) -> None:
        with writing(target) as output:
            header = _header(original, rows, definitions)
            output.write("".join(f"{line}\n" for line in header).encode())
            for batch, scored in reread(source, rows, every):
                output.write(_records(batch, scored).encode())

    if not as_bcf:
        write_text(path)
        return
    with replacing(path) as scratch, TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        text = Path(folder) / "scored.vcf"
        write_text(text)
        # Not through pysam's own writer, which adds and removes END.
        source_name, target_name = str(text.absolute()), str(scratch.absolute())
        bcftools.view("--no-version", "-Ob", "-o", target_name, source_name, catch_stdout=False)


def score_definitions(threshold: float | None, margin: float, method: str | None) -> list[str]:
    """The header lines that say what the scores are."""
    lines = [
        f'##INFO=<ID={name},Number=A,Type={kind},Description="{description}">'.format(
            threshold=threshold, margin=margin
        )
        for name, kind, description in _FIELDS.values()
        if threshold is not None or "{threshold}" not in description
    ]
    return [*lines, METHOD_LINE + " ".join(method.split())] if method else lines


def complete_header(path: Path) -> list[str]:
    """The header, and the definitions that it omits but the records use, which BCF requires."""
    try:
        with htslib_reading(path) as records:
            if not records.is_bcf:
                for _ in records:
                    pass
            return str(records.header).splitlines()
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{path} cannot be written as BCF, because htslib cannot read it ({error}). "
            "Name the output .vcf or .vcf.gz."
        ) from error


def _header(original: list[str], rows: pl.DataFrame, definitions: list[str]) -> Iterator[str]:
    *meta, columns = original
    earlier = METHOD_LINE, *(f"##INFO=<ID={name}," for name, _, _ in _FIELDS.values())
    if not (meta and meta[0].startswith("##fileformat=")):
        yield "##fileformat=VCFv4.2"
    yield from (line for line in meta if not line.startswith(earlier))
    contigs = declared(meta, "contig", "ID")
    for contig in rows["chrom"].unique(maintain_order=True):
        if contig not in contigs:
            yield f"##contig=<ID={contig}>"
    yield from definitions
    yield columns


def _records(batch: pl.DataFrame, scored: pl.DataFrame) -> str:
    columns = [column for column in _FIELDS if column in scored.columns]
    values = scored.select(columns).cast({pl.Boolean: pl.Int8}).cast(pl.String)
    values = values.with_columns(pl.col("note").str.replace_many(["; ", " "], ["|", "_"]))
    values = values.fill_null(".").with_columns(batch["line"])
    grouped = values.group_by("line", maintain_order=True).all()
    by_record = grouped.select(pl.col(columns).list.join(","))
    entries = [
        pl.when(pl.col(column).str.contains("[^.,]")).then(
            f"{_FIELDS[column][0]}=" + pl.col(column)
        )
        for column in columns
    ]
    kept = pl.col("INFO").str.replace_all(rf"(^|;)({_OURS})=[^;]*", "").str.strip_chars(";")
    info = pl.concat_str(
        pl.when(~kept.is_in(["", "."])).then(kept), *entries, separator=";", ignore_nulls=True
    )
    records = batch.filter(pl.col("allele") == 0).hstack(by_record)
    lines = records.with_columns(
        INFO=info, POS=pl.col("pos").cast(pl.String).fill_null(".")
    ).select(
        pl.concat_str(*FIXED_COLUMNS, "samples", separator="\t", ignore_nulls=True).str.join("\n")
    )
    return f"{lines.item()}\n"
