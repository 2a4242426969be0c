"""Repeating a call to a cloud's API, without losing track of what it may have done."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from launchers.errors import LaunchError, Refused, Unreachable

T = TypeVar("T")

TIMEOUT_SECONDS = 20.0
PATIENCE_SECONDS = 60.0
BACKOFF_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 8.0
ATTEMPTS = 3


class Rejected(Refused):
    """The provider said no, and `code` is its word for why."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class NotYet(Unreachable):
    """The request was not acted on, and may be later: a rate limit, or something still too new."""


def persist(call: Callable[[], T], *, creates: bool = False) -> T:
    """`call` must be safe to repeat.

    With `creates`, any error but a plain `Unreachable` proves that no try had an effect.
    """
    give_up, longest = time.monotonic() + PATIENCE_SECONDS, BACKOFF_SECONDS
    unanswered: list[Unreachable] = []
    while True:
        try:
            return call()
        except LaunchError as error:
            if type(error) is Unreachable:
                unanswered.append(error)
            again = isinstance(error, Unreachable) and len(unanswered) < ATTEMPTS
            if not again or time.monotonic() > give_up:
                if creates and unanswered and error is not unanswered[-1]:
                    raise Unreachable(f"{unanswered[-1]} Then: {error}") from error
                raise
        time.sleep(random.uniform(longest / 2, longest))
        longest = min(2 * longest, LONGEST_PAUSE_SECONDS)
