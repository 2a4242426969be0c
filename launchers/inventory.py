"""One listing of a provider's machines, shared by every job that waits on it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from launchers.errors import LaunchError, Unreachable, only_launch_errors
from launchers.machine import Machine

# Between listings, so that all who need a fresh one share it. A fleet waits longer, or its listings
# would use up the calls that its creates and deletes need.
GAP_SECONDS, MACHINES_PER_GAP, MOST_GAPS = 0.5, 4, 10
PASSES = 2  # a machine can slip between the pages of one listing, so absence takes two


@dataclass(frozen=True)
class Listing:
    began: float  # by the monotonic clock
    machines: list[Machine]


class Inventory:
    def __init__(self, list_machines: Callable[[Collection[str]], list[Machine]]) -> None:
        self._list_machines = list_machines
        self._locations: dict[str, str | None] = {}  # by job
        self._recent: deque[Listing] = deque(maxlen=PASSES)
        self._failure: tuple[float, LaunchError] | None = None  # when it came, and what
        self._busy = False
        self._next = 0.0
        self._changed = threading.Condition()

    def watch(self, name: str, location: str | None) -> None:
        """Listings that begin from now on cover this location for this job, or none."""
        with self._changed:
            self._locations[name] = location

    def remembered(self) -> list[Machine]:
        with self._changed:
            return union(listing.machines for listing in self._recent)

    def since(self, moment: float, passes: int, patience: float) -> list[Machine]:
        """All that is in the last `passes` listings, once each of them began after `moment`."""
        give_up = time.monotonic() + patience
        with self._changed:
            while len(fresh := [each for each in self._recent if each.began >= moment]) < passes:
                if self._failure and self._failure[0] >= moment:
                    raise self._failure[1].with_traceback(None)
                if not self._busy:
                    self._busy = True
                    threading.Thread(target=self._refresh, daemon=True).start()
                if not self._changed.wait(give_up - time.monotonic()):
                    raise Unreachable("The provider is slow to list its machines.")
            return union(listing.machines for listing in fresh[-passes:])

    def _refresh(self) -> None:
        """In a thread of its own, so that a caller with another way forward can stop waiting."""
        time.sleep(max(0, self._next - time.monotonic()))
        with self._changed:
            began, locations = time.monotonic(), set(filter(None, self._locations.values()))
        listing, failure = None, None
        try:
            with only_launch_errors():
                listing = Listing(began, self._list_machines(locations))
        except LaunchError as error:
            failure = (time.monotonic(), error)
        with self._changed:
            if listing:
                self._recent.append(listing)
            gaps = min(max(1, len(self.remembered()) / MACHINES_PER_GAP), MOST_GAPS)
            self._failure, self._busy, self._next = failure, False, began + gaps * GAP_SECONDS
            self._changed.notify_all()


def union(listings: Iterable[list[Machine]]) -> list[Machine]:
    return list({machine.resource.id: machine for each in listings for machine in each}.values())
