"""Jobs as the tasks of Slurm job arrays."""

import getpass
from pathlib import Path

from launchers.contract import Resource
from launchers.slurm.commands import cluster


class SlurmLauncher:
    def account(self) -> str:
        return f"{getpass.getuser()} on {cluster()}"

    def list_owned(self) -> list[Resource]:
        return []  # nothing can be submitted yet


def open_launcher(state: Path) -> SlurmLauncher:
    return SlurmLauncher()
