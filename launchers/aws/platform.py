"""The settings of a platform on AWS."""

from typing import Literal

from launchers.platforms import CloudPlatform


class AwsPlatform(CloudPlatform):
    provider: Literal["aws"]
