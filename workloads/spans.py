"""`spans.jsonl`: stretches of reference and the variants on them, with no names or positions.

A span holds every base that its variants' windows need, so a window that runs off its span has
reached the end of a contig.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Variant(NamedTuple):
    id: int
    offset: int  # of the first REF base in the span, from 0
    ref: str
    alt: str


class Span(NamedTuple):
    sequence: str  # upper case
    variants: list[Variant]  # by offset; a site's variants are never split between spans

    def to_line(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":")) + "\n"

    @classmethod
    def from_line(cls, line: str | bytes) -> "Span":
        fields = json.loads(line)
        return cls(fields["sequence"], list(map(Variant._make, fields["variants"])))


def read_spans(path: Path) -> Iterator[Span]:
    with path.open() as lines:
        yield from map(Span.from_line, lines)


def first_variants(spans: Iterable[Span], count: int) -> Iterator[Span]:
    """The spans, cut off after `count` variants."""
    for sequence, variants in spans:
        yield Span(sequence, variants[:count])
        count -= len(variants)
        if count <= 0:
            return
