"""Installs what the image lacks, from hash-locked lists, into the job's own folder."""

import importlib
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from workloads import children
from workloads.errors import JobError, MachineError

REQUIREMENTS = Path(__file__).with_name("requirements")  # one file for each importable name
PACKAGES_FOLDER = ".packages"

_PIP_OPTIONS = (
    "--require-hashes",
    "--no-deps",
    "--only-binary=:all:",
    "--no-compile",
    "--no-cache-dir",
    "--no-input",
    "--no-user",
    "--quiet",
    "--disable-pip-version-check",
)


def install(module: str, folder: Path) -> None:
    """Does nothing if the image has the module, or an earlier start installed it."""
    target = _target(module, folder)
    if target.exists() or find_spec(module):
        return
    requirements = REQUIREMENTS / f"{module}.txt"
    if not find_spec("pip"):
        raise JobError(f"This Python has neither {module} nor pip. Install {requirements} in it.")
    print(f"installing {module}")
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    arguments = ["install", *_PIP_OPTIONS, f"--target={partial}", f"--requirement={requirements}"]
    with children.start("pip", arguments) as pip:
        if pip.wait() != 0:
            raise MachineError(
                f"Could not install {module}; the job's log has pip's reasons. On a machine with "
                "no internet, use an image or environment that already has it."
            )
    partial.rename(target)


def activate(module: str, folder: Path) -> None:
    """Let this process import what `install` added, ahead of the image's older dependencies."""
    target = _target(module, folder)
    if target.exists() and str(target) not in sys.path:
        sys.path.insert(0, str(target))
        importlib.invalidate_caches()


def _target(module: str, folder: Path) -> Path:
    return folder.resolve() / PACKAGES_FOLDER / module
