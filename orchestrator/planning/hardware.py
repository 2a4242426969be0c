"""What a platform computes with: how much it holds, and how fast it is beside an H100."""

import os
import re
from dataclasses import dataclass
from functools import cache

from launchers.platforms import LocalPlatform
from launchers.registry import Platform
from workloads import gpus
from workloads.evo2.architecture import Architecture

# Published speeds of Arc's code, as a share of an H100's. The L40S is the slower host's.
SHARE_OF_H100 = {"H100": 1.0, "H200": 1.0, "L40S": 0.21, "L40": 0.23, "L4": 0.1}
UNLISTED_SHARE = 0.2
CPU_FLOPS_PER_CORE = 10e9
MOST_CPU_TOKENS_PER_SECOND = 2e4


@dataclass(frozen=True)
class Hardware:
    gpu: str | None
    gpu_memory_gib: float | None
    cpu_only: bool = False

    def speed(self, on_h100: float, architecture: Architecture) -> float:
        """Tokens a second."""
        if self.cpu_only:
            flops_per_token = 2 * architecture.parameters
            flops = CPU_FLOPS_PER_CORE * (os.cpu_count() or 1)
            return min(MOST_CPU_TOKENS_PER_SECOND, flops / flops_per_token)
        words = re.split(r"[\W_]+", (self.gpu or "").upper())
        return on_h100 * next(
            (SHARE_OF_H100[w] for w in words if w in SHARE_OF_H100), UNLISTED_SHARE
        )


def of(platform: Platform) -> Hardware:
    if isinstance(platform, LocalPlatform) and not platform.gpu:
        return _this_machine()
    return Hardware(platform.gpu_name, platform.gpu_memory_gib, cpu_only=not platform.gpus)


def main_memory_gib() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30


@cache
def _this_machine() -> Hardware:
    try:
        name, mebibytes = gpus.query("name", "memory.total")[0]
        return Hardware(name, float(mebibytes) / 1024)
    except (IndexError, ValueError):
        return Hardware(None, None, cpu_only=True)
