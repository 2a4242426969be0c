"""What `doctor` can learn of a cluster without queueing anything."""

import os
from collections.abc import Callable

from launchers.contract import Finding, Verdict
from launchers.errors import LaunchError, Refused, Unreachable
from launchers.slurm import arrays, runtime
from launchers.slurm.platform import SlurmPlatform


def check(platform: SlurmPlatform) -> list[Finding]:
    checks = {"shared folder": folder, "Python": python, "request": request}
    return [_finding(subject, each, platform) for subject, each in checks.items()]


def folder(platform: SlurmPlatform) -> str:
    nearest = next(each for each in (platform.folder, *platform.folder.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise Refused(f"You cannot write to {nearest}. Choose another `folder`.")
    return f"{platform.folder} can be written to from here"


def python(platform: SlurmPlatform) -> str:
    if platform.python:
        return runtime.interpreter(platform.python)
    return f"the image, under {runtime.apptainer()}"


def request(platform: SlurmPlatform) -> str:
    arrays.sbatch(platform, "--test-only", f"--time={platform.time or 1}")
    return "Slurm would accept it"


def _finding(subject: str, ask: Callable[[SlurmPlatform], str], platform: SlurmPlatform) -> Finding:
    try:
        return Finding(subject, Verdict.OK, ask(platform))
    except Unreachable as error:
        return Finding(subject, Verdict.NOT_CHECKABLE, str(error))
    except (LaunchError, OSError) as error:
        return Finding(subject, Verdict.FAILED, str(error))
