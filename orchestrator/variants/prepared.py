"""What preparing a run's variants found. Light enough for any command to import."""

from pydantic import BaseModel


class Shard(BaseModel, frozen=True):
    """The variants with ids from `first_id`, and the spans file that holds them."""

    file: str
    first_id: int
    variants: int
    sites: int
    bases: int


class Prepared(BaseModel, frozen=True):
    rows: int  # one for each alternate allele in the inputs
    variants: int  # distinct and scorable
    sites: int
    skipped: dict[str, int]  # rows, by reason
    flagged: dict[str, int]  # rows, by flag
    shards: list[Shard]
