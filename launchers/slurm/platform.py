"""The settings of a platform on Slurm."""

from typing import Literal

from launchers.platforms import BasePlatform


class SlurmPlatform(BasePlatform):
    provider: Literal["slurm"]
