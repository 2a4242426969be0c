"""Repeating a call to a cloud's API, without losing track of what it may have done."""

import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from launchers.errors import LaunchError, Refused, Unreachable

T = TypeVar("T")

TIMEOUT_SECONDS = 20.0
PATIENCE_SECONDS = 65.0  # outlasts a one-minute rate limit
BACKOFF_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 8.0
ATTEMPTS = 3


class Rejected(Refused):
    """The provider said no, and `code` is its word for why, or the HTTP status."""

    def __init__(self, message: str, code: str | int) -> None:
        super().__init__(message)
        self.code = code


class NotYet(Unreachable):
    """The request was not acted on, and may be later: a rate limit, or something still too new."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait  # seconds, where the provider says how long


def with_retries(call: Callable[[], T], *, creates: bool = False, attempts: int = ATTEMPTS) -> T:
    """`call` must be safe to repeat, unless `attempts`, the tries that may go unanswered, is 1.

    With `creates`, any error but a plain `Unreachable` proves that no try had an effect.
    """
    give_up, wait = time.monotonic() + PATIENCE_SECONDS, 0.0
    back_off = tenacity.wait_random_exponential(
        BACKOFF_SECONDS, max=LONGEST_PAUSE_SECONDS, min=BACKOFF_SECONDS / 2
    )
    unanswered: list[Unreachable] = []

    def worth_repeating(error: BaseException) -> bool:
        nonlocal wait
        wait = error.wait if isinstance(error, NotYet) else 0
        if type(error) is Unreachable:
            unanswered.append(error)
        in_time = time.monotonic() + wait < give_up
        return isinstance(error, Unreachable) and len(unanswered) < attempts and in_time

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(worth_repeating),
        wait=lambda state: wait or back_off(state),
        reraise=True,
    )
    try:
        return retrying(call)
    except LaunchError as error:
        if creates and unanswered and error is not unanswered[-1]:
            raise Unreachable(f"{unanswered[-1]} Then: {error}") from error
        raise
