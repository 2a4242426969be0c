"""Launchers by name. Each is imported when it is opened, as some providers' clients are slow to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from launchers.contract import Launcher


def _local(state: Path) -> Launcher[Any]:
    from launchers.local import LocalLauncher

    return LocalLauncher(state)


def _runpod(state: Path) -> Launcher[Any]:
    from launchers.cloud import CloudLauncher
    from launchers.runpod.provider import Runpod

    return CloudLauncher(Runpod())


_OPENERS: dict[str, Callable[[Path], Launcher[Any]]] = {"local": _local, "runpod": _runpod}

PROVIDERS = tuple(_OPENERS)


def open_launcher(provider: str, state: Path) -> Launcher[Any]:
    """Never touches the network. `state` is a private folder that outlives the run.

    Open each provider once and share it: its jobs then share one listing and one rate limit.
    """
    return _OPENERS[provider](state)
