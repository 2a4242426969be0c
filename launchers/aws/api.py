"""boto3 for AWS: credentials, a client for each region, and its errors translated to ours."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from launchers import retries
from launchers.errors import LaunchError, NoCredentials, Refused, Unreachable
from launchers.retries import NotYet, Rejected, with_retries
from launchers.vm import may_use_identity

T = TypeVar("T")

REGIONS_VARIABLE = "STUDY_AWS_REGIONS"
THROTTLED = {
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
NO_CAPACITY = {  # some come with a 500, and are final all the same
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientVolumeCapacity",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
}

# Below this level it logs whole requests, and a machine's host key with them.
logging.getLogger("botocore").setLevel(logging.INFO)


class Api:
    def __init__(self) -> None:
        self._session: boto3.Session | None = None
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = threading.Lock()  # a session is not safe to share, though its clients are

    def call(
        self,
        service: str,
        region: str | None,
        method: str,
        *,
        creates: bool = False,
        too_new: Collection[str] = (),
        **request: Any,
    ) -> Any:
        """`too_new` are the codes with which AWS denies what it has only just made."""

        def once() -> Any:
            try:
                return getattr(self._client(service, region), method)(**request)
            except exceptions.ClientError as error:
                raise _error(error, too_new) from error
            except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
                raise Unreachable(f"AWS gave no answer: {error}") from error
            except (ResponseParserError, exceptions.IncompleteReadError) as error:
                raise Unreachable("AWS gave an answer that makes no sense.") from error
            except (exceptions.BotoCoreError, ValueError) as error:
                raise Refused(f"The AWS settings cannot be used: {_brief(str(error))}") from error

        return with_retries(once, creates=creates)

    def ec2(self, region: str | None, method: str, **request: Any) -> Any:
        return self.call("ec2", region, method, **request)

    def listed(self, region: str | None, method: str, key: str, **request: Any) -> Iterator[Any]:
        """What is under `key` on every page."""
        while key in (page := self.ec2(region, method, **request)):
            yield from page[key]
            if not page.get("NextToken"):
                return
            request["NextToken"] = page["NextToken"]
        raise Unreachable(f"AWS's answer lacks its {key}.")

    def across(self, regions: Collection[str] | None, ask: Callable[[str], list[T]]) -> list[T]:
        """Asks these regions at once, or every enabled one."""
        if regions is None:
            enabled = self.listed(None, "describe_regions", "Regions")
            regions = chosen_regions() or [each["RegionName"] for each in enabled]

        def named(region: str) -> list[T]:
            try:
                return ask(region)
            except Rejected as error:
                advice = f"If it is barred to you, list the others in {REGIONS_VARIABLE}."
                raise Refused(f"In {region}, {error} {advice}") from error

        with ThreadPoolExecutor(32) as pool:
            return [each for found in pool.map(named, sorted(regions)) for each in found]

    def _client(self, service: str, region: str | None) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                self._session = self._session or _log_in()
                config = Config(
                    region_name=region or self._session.region_name or "us-east-1",
                    connect_timeout=5,
                    read_timeout=retries.TIMEOUT_SECONDS,
                    retries={"total_max_attempts": 1},  # `with_retries` must see each lost answer
                    max_pool_connections=50,
                )
                client = self._session.client(service, config=config)  # type: ignore[call-overload]
                self._clients[service, region] = client
            return self._clients[service, region]


def chosen_regions() -> list[str]:
    return os.environ.get(REGIONS_VARIABLE, "").replace(",", " ").split()


def filters(conditions: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"Name": name, "Values": [value] if isinstance(value, str) else list(value)}
        for name, value in conditions.items()
    ]


def _log_in() -> boto3.Session:
    core = botocore.session.get_session()
    if not may_use_identity("aws"):
        core.get_component("credential_provider").remove("iam-role")
    if not core.get_credentials():
        raise NoCredentials(
            "No AWS credentials were found. Run `aws configure`, or put AWS_PROFILE=…, or"
            " AWS_ACCESS_KEY_ID=… and AWS_SECRET_ACCESS_KEY=…, in ~/.config/study/env."
        )
    return boto3.Session(botocore_session=core)


def _error(error: exceptions.ClientError, too_new: Collection[str]) -> LaunchError:
    said = error.response.get("Error", {})
    code, status = said.get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
    message = f"AWS answered {code or status}: {_brief(said.get('Message') or 'no reason given')}."
    if code in THROTTLED or code in too_new:
        return NotYet(message)
    in_its_own_words = code and not code.isdecimal()
    if code in NO_CAPACITY or (in_its_own_words and status < HTTPStatus.INTERNAL_SERVER_ERROR):
        return Rejected(message, code)
    return Unreachable(message)


def _brief(text: str) -> str:
    """Later lines can quote the request and its session token."""
    return text.partition("\n")[0].partition(" Encoded authorization")[0][:500].rstrip(".")
