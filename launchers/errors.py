"""Launcher failures, named by what the caller should do.

LaunchError
├── Refused       stop: a retry cannot mend it
│   └── NoCredentials   the provider is simply not set up
├── NoCapacity    nothing was created; try the next allowed location
├── Unreachable   try again; after `submit`, find out first whether it went through
└── BadMachine    delete this machine; another may do
"""

from collections.abc import Iterator
from contextlib import contextmanager


class LaunchError(Exception):
    """The message names the cause and, where there is one, the fix. It holds no secret."""


class Refused(LaunchError):
    """Credentials, quota, balance or a bad request. After `submit`, nothing was created."""


class NoCredentials(Refused):
    """No credentials were found, as opposed to credentials that do not work."""


class NoCapacity(LaunchError):
    """The location has no such machine to rent now."""


class Unreachable(LaunchError):
    """The provider or the machine gave no usable answer."""


class BadMachine(LaunchError):
    """The wrong location, GPU or host key, or a machine that cannot start."""


@contextmanager
def only_launch_errors() -> Iterator[None]:
    """An answer that trips up its reader proves nothing. Its words may be secret, so none shows."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        raise Unreachable(f"The answer could not be used ({type(error).__name__}).") from error
