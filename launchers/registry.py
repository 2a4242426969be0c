"""Every provider. Each is imported when it is opened, as some of their clients are slow to."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from launchers.aws.platform import AwsPlatform
from launchers.contract import Launcher
from launchers.gcp.platform import GcpPlatform
from launchers.platforms import BasePlatform, CloudPlatform, LocalPlatform
from launchers.runpod.platform import RunpodPlatform
from launchers.slurm.platform import SlurmPlatform

Platform = Annotated[
    AwsPlatform | GcpPlatform | LocalPlatform | RunpodPlatform | SlurmPlatform,
    Field(discriminator="provider"),
]

PLATFORM_TYPES: dict[str, type[BasePlatform]] = {
    "aws": AwsPlatform,
    "gcp": GcpPlatform,
    "local": LocalPlatform,
    "runpod": RunpodPlatform,
    "slurm": SlurmPlatform,
}

_MODULES = {  # each has `open_launcher(state)`
    "aws": "launchers.aws.provider",
    "gcp": "launchers.gcp.provider",
    "local": "launchers.local",
    "runpod": "launchers.runpod.provider",
    "slurm": "launchers.slurm.launcher",
}

PROVIDERS = tuple(PLATFORM_TYPES)
CLOUDS = tuple(name for name, kind in PLATFORM_TYPES.items() if issubclass(kind, CloudPlatform))


def open_launcher(provider: str, state: Path) -> Launcher[Any]:
    """Never touches the network. `state` is a private folder that outlives the run.

    Open each provider once and share it: its jobs then share one listing and one rate limit.
    """
    launcher: Launcher[Any] = import_module(_MODULES[provider]).open_launcher(state)
    return launcher
