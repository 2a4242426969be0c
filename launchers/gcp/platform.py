"""The settings of a platform on Google Cloud."""

from typing import Literal

from launchers.platforms import CloudPlatform


class GcpPlatform(CloudPlatform):
    provider: Literal["gcp"]
