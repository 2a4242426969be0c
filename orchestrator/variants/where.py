"""`--where`: conditions such as `AF < 0.01 or AF is missing`, parsed and never evaluated as code.

A field is a list of values, and a test passes if any of them does. With no value, a test's result
is null, so that "did not match" and "could not tell" are counted apart.
"""

import difflib
import operator
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import NoReturn

import polars as pl

from orchestrator.errors import InputError
from orchestrator.variants.cells import as_number, is_missing, refuse_first
from orchestrator.variants.contigs import contig_key, key_of

LONGEST_CONDITION = 2000
_DEEPEST = 20
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|`[^`]*`|[<>=!]=|&&|\|\||[^\s<>=!~()&|"`,]+|\S""")
_SYNONYMS = {"&&": "and", "&": "and", "||": "or", "|": "or", "=": "==", "!": "not"}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SYNTAX = {*_ORDERINGS, "==", "!=", "~", "(", ")", ",", "and", "or", "not", "is", "in", ""}
_VALUE = pl.element()
_UNSET = ["0", "0.0", "false", "no"]  # a flag, as tables write it


class Condition:
    """One `--where`, bound to the fields of one file."""

    def __init__(self, text: str, path: Path, fields: dict[str, pl.Expr]) -> None:
        self._text, self._path, self._fields = text, path, fields
        self._numeric: dict[str, pl.Expr] = {}
        if len(text) > LONGEST_CONDITION:
            raise InputError(f"A --where condition may have {LONGEST_CONDITION:,} characters.")
        self._tokens = _TOKEN.findall(text)
        self._passes = self._either(0)
        if self._tokens:
            self._fail("and, or, or the end")

    def test(self, batch: pl.DataFrame) -> pl.Series:
        for name, values in self._numeric.items():
            cells = batch.select("line", value=values).explode("value")
            value = pl.col("value")
            refuse_first(
                self._path,
                cells.filter(as_number(value).is_null(), ~is_missing(value)),
                "value",
                f"is not plainly a number, and --where compares {name!r} with one. Write numbers "
                "like 1250 or 0.25",
            )
        return batch.select(self._passes).to_series()

    def _either(self, depth: int) -> pl.Expr:
        return reduce(operator.or_, self._separated("or", lambda: self._both(depth)))

    def _both(self, depth: int) -> pl.Expr:
        return reduce(operator.and_, self._separated("and", lambda: self._term(depth)))

    def _separated(self, separator: str, parse: Callable[[], pl.Expr]) -> list[pl.Expr]:
        parts = [parse()]
        while self._take(separator):
            parts.append(parse())
        return parts

    def _term(self, depth: int) -> pl.Expr:
        if depth > _DEEPEST:
            self._fail("less nesting")
        if self._take("not"):
            return ~self._term(depth + 1)
        if self._take("("):
            inner = self._either(depth + 1)
            self._expect(")")
            return inner
        return self._comparison(self._field())

    def _comparison(self, name: str) -> pl.Expr:
        values = self._fields[name].list.filter(~is_missing(_VALUE))
        present = values.list.len().fill_null(0) > 0

        def any_value(test: pl.Expr) -> pl.Expr:
            return pl.when(present).then(values.list.eval(test).list.any())

        if self._take("is"):
            negated = self._take("not")
            self._expect("missing")
            return present if negated else ~present
        if self._take("in"):
            self._expect("(")
            options = self._separated(",", lambda: _equals(name, self._words("a value")))
            self._expect(")")
            return any_value(reduce(operator.or_, options))
        if self._take("=="):
            return any_value(_equals(name, self._words("a value")))
        if self._take("!="):
            return ~any_value(_equals(name, self._words("a value")))
        if self._take("~"):
            part = self._words("a value").lower()
            return any_value(_VALUE.str.to_lowercase().str.contains(part, literal=True))
        for symbol, compare in _ORDERINGS.items():
            if self._take(symbol):
                self._numeric[name] = values
                return any_value(compare(as_number(_VALUE), self._number()))
        return any_value(~_VALUE.str.to_lowercase().is_in(_UNSET)).fill_null(False)

    def _field(self) -> str:
        name = self._words("a column or INFO field")
        if name in self._fields:
            return name
        folded = {field.lower(): field for field in self._fields}
        if name.lower() in folded:
            return folded[name.lower()]
        nearest = difflib.get_close_matches(name.lower(), folded, n=5, cutoff=0)
        raise InputError(
            f"--where names {name!r}, which {self._path} does not have. "
            f"The nearest are {', '.join(repr(folded[field]) for field in nearest)}."
        )

    def _number(self) -> float:
        number = _parse_number(self._tokens[0]) if self._tokens else None
        if number is None:
            self._fail("a number")
        self._tokens.pop(0)
        return number

    def _words(self, wanted: str) -> str:
        words = []
        while self._next() not in _SYNTAX:
            word = self._tokens.pop(0)
            words.append(word[1:-1] if word[0] in "\"'`" and word[0] == word[-1] else word)
        if not words:
            self._fail(wanted)
        return " ".join(words)

    def _next(self) -> str:
        token = self._tokens[0].lower() if self._tokens else ""
        return _SYNONYMS.get(token, token)

    def _take(self, token: str) -> bool:
        return self._next() == token and bool(self._tokens.pop(0))

    def _expect(self, token: str) -> None:
        if not self._take(token):
            self._fail(repr(token))

    def _fail(self, wanted: str) -> NoReturn:
        found = repr(self._tokens[0]) if self._tokens else "the end"
        raise InputError(
            f"Cannot read --where {self._text!r}: expected {wanted}, found {found}. Write it like "
            '"AF < 0.01 or AF is missing", and quote names and values that contain symbols.'
        )


def _equals(field: str, literal: str) -> pl.Expr:
    if field == "chrom":
        return contig_key(_VALUE) == key_of(literal)
    same_text = _VALUE.str.to_lowercase() == literal.lower()
    number = _parse_number(literal)
    return same_text if number is None else same_text | as_number(_VALUE).eq_missing(number)


def _parse_number(text: str) -> float | None:
    number: float | None = pl.select(as_number(pl.lit(text))).item()
    return number
