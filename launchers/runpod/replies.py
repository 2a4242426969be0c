"""The parts of Runpod's replies that are used. All else, a pod's host key included, is dropped."""

from datetime import datetime
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from launchers.errors import Unreachable


class Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


R = TypeVar("R", bound=Reply)


def parse(shape: type[R], reply: Any) -> R:
    try:
        return shape.model_validate(reply)
    except ValidationError as error:
        fields = ", ".join(".".join(map(str, each["loc"])) for each in error.errors())
    raise Unreachable(f"Runpod's answer has an unexpected shape: {shape.__name__} {fields}")


class Ownership(Reply):
    owner: str = Field(alias="STUDY_OWNER")
    run: str = Field(alias="STUDY_RUN")
    deadline: float = Field(alias="STUDY_DEADLINE")


class Endpoint(Reply):
    host: str
    port: int
    username: str


class Ssh(Reply):
    direct: Endpoint | None = None


class Pod(Reply):
    id: str
    name: str
    status: str
    env: Ownership
    data_center_id: str | None = None
    ssh: Ssh | None = None
    cost: float | None = None
    disk: int | None = None
    created_at: datetime | None = None


class Pagination(Reply):
    next_cursor: str | None = None
    has_next_page: bool = False


class PodPage(Reply):
    pods: list[dict[str, Any]] = Field(repr=False)  # other people's may have any shape
    pagination: Pagination | None = None


class GpuPrice(Reply):
    secure: float | None = None


class Stock(Reply):
    id: str
    availability: str


class GpuType(Reply):
    price: GpuPrice
    data_centers: list[Stock] | None = None


class Charge(Reply):
    total_amount: float


class Bill(Reply):
    records: list[Charge]


class LogLine(Reply):
    line: str
