"""The settings of a platform on Runpod."""

from typing import Literal

from launchers.platforms import CloudPlatform


class RunpodPlatform(CloudPlatform):
    provider: Literal["runpod"]
