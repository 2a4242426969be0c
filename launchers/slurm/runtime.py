"""How a task runs Python: in a named environment, or in an image under Apptainer."""

import os
import shutil
from pathlib import Path

from launchers.errors import Refused
from launchers.slurm.platform import SlurmPlatform
from launchers.slurm.tickets import root_of

# All that a task inherits: what `module load` and Slurm need, and so no credential.
INHERITED = {
    "APPTAINER_BIND",
    "APPTAINER_BINDPATH",
    "CC",
    "CPATH",
    "CUDA_HOME",
    "HOME",
    "LANG",
    "LC_ALL",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "LOGNAME",
    "OMP_NUM_THREADS",
    "PATH",
    "PYTHONPATH",
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "SLURM_CLUSTERS",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "USER",
}


def cpus(platform: SlurmPlatform) -> int:
    return platform.cpus or 4 * platform.gpus or 2


def task_environment(platform: SlurmPlatform) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name in INHERITED}
    return {"OMP_NUM_THREADS": str(cpus(platform)), "PYTHONUNBUFFERED": "1"} | inherited


def login_environment(platform: SlurmPlatform) -> dict[str, str]:
    """A task's, and the ways to the internet."""
    ways = {
        f"{prefix}{name}": value
        for name, value in os.environ.items()
        if name.startswith("PIP_") or name.lower().endswith("_proxy")
        for prefix in ("", "APPTAINERENV_")
    }
    return task_environment(platform) | ways


def exports(platform: SlurmPlatform) -> str:
    """Shell lines for what only the node knows. Apptainer lets through what bears its prefix."""
    lines = [] if platform.gpus else ["export CUDA_VISIBLE_DEVICES="]
    if not platform.python:
        lines += [
            f'[ -z "${{{name}+set}}" ] || export APPTAINERENV_{name}="${name}"'
            for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")
        ]
    return "".join(f"{line}\n" for line in lines)


def python(platform: SlurmPlatform, folder: Path, *, gpus: bool) -> list[str]:
    """The words that run Python in a job's folder. A container sees nothing of the real home."""
    if platform.python:
        return [interpreter(platform.python)]
    options = ["--cleanenv", "--no-privs", "--bind", str(root_of(platform.folder))]
    options += ["--home", str(folder), "--pwd", str(folder), *(["--nv"] if gpus else [])]
    return [apptainer(), "exec", *options, str(image_file(platform)), "python3"]


def interpreter(named: Path) -> str:
    path = named / "bin/python" if named.is_dir() else named
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise Refused(f"There is no Python at {path}. Set `python` to an environment's folder.")
    return str(path)


def apptainer() -> str:
    for name in ("apptainer", "singularity"):
        if shutil.which(name):
            return name
    raise Refused(
        "There is no `apptainer` here. Load its module, or set `python` to an environment that "
        "has PyTorch."
    )


def image_file(platform: SlurmPlatform) -> Path:
    if not platform.image:
        raise Refused("A Slurm platform needs `python` or `image`.")
    return root_of(platform.folder) / "images" / f"{platform.image.rpartition(':')[2]}.sif"
