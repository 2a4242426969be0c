"""Finds weight files, and hands out none whose SHA-256 it has not checked. Needs no torch."""

import errno
import hashlib
import os
from pathlib import Path
from urllib.parse import quote

from workloads.errors import JobError, MachineError
from workloads.job import Weights

_REFUSED = (401, 403, 404)


def url(weights: Weights) -> str:
    return hub_url(*_address(weights))


def hub_url(repo: str, revision: str, file: str) -> str:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return f"{hub}/{quote(repo)}/resolve/{quote(revision, safe='')}/{quote(file)}"


def fetch(weights: Weights) -> Path:
    """From the Hugging Face cache, else the hub. A damaged copy in the cache is replaced.

    Raises `MachineError` for trouble that may pass, and `JobError` for any other.
    """
    repo, revision, file = _address(weights)
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ModuleNotFoundError as error:
        raise JobError(f"Fetching {file} needs a client: pip install huggingface-hub") from error

    cached = try_to_load_from_cache(repo, file, revision=revision)
    if isinstance(cached, str) and is_intact(Path(cached), weights):
        return Path(cached)
    try:
        stale = isinstance(cached, str)
        path = Path(hf_hub_download(repo, file, revision=revision, force_download=stale))
    except Exception as error:  # the HTTP and Xet clients share no base class
        raise _download_error(error, f"{file} of {repo} at {revision}") from error
    if not is_intact(path, weights):
        raise JobError(
            f"{file} of {repo} at {revision} does not have the SHA-256 {weights.sha256}, so it "
            "was not opened. Check the revision and the hash in the config."
        )
    return path


def is_intact(path: Path, weights: Weights) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == weights.sha256


def _address(weights: Weights) -> tuple[str, str, str]:
    if not (weights.repo and weights.revision and weights.file):
        raise JobError(
            f"No file with the SHA-256 {weights.sha256} came with the job, and the config names no "
            "Hugging Face repo, revision and file to fetch it from."
        )
    return weights.repo, weights.revision, weights.file


def _download_error(error: Exception, what: str) -> Exception:
    for cause in (error, error.__cause__):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in _REFUSED:
            return JobError(
                f"Hugging Face answered {status} for {what}. Check that it exists and is public."
            )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return JobError(f"There is no room for {what}. Use a larger disk, or set HF_HOME to one.")
    return MachineError(f"Could not download {what}: {error}")
