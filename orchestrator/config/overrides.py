"""A study's file, changed by what was asked for on the command line."""

from pathlib import Path
from typing import Any

from orchestrator.config import loading, models, shipped
from orchestrator.config.study import Study
from orchestrator.errors import InputError
from orchestrator.files import checkpoint_sha256

PATH_KEYS = ("variants", "reference", "labels", "regions", "panel")


def load(
    config: str | Path | None,
    *,
    model: str | None = None,
    architecture: Path | None = None,
    **settings: Any,
) -> Study:
    """A setting of None, an empty list or False leaves the file's value alone."""
    given = {
        key: _from_here(value) if key in PATH_KEYS else value
        for key, value in settings.items()
        if value is not None and value is not False and value != []
    }
    if model or architecture:
        given["model"] = _model(model, architecture)
    return loading.load(config, given)


def _from_here(value: Any) -> Any:
    """Paths in a file are relative to that file; these are relative to the working folder."""
    if isinstance(value, list):
        return [_from_here(each) for each in value]
    return Path(value).expanduser().absolute() if isinstance(value, str | Path) else value


def _model(model: str | None, architecture: Path | None) -> str | dict[str, Any]:
    known = shipped.part("models")
    if architecture and (not model or model in known):
        raise InputError("--architecture describes a checkpoint, so give one with --model FILE.")
    if model in known:
        return str(model)
    if not (path := Path(str(model))).is_file():
        raise InputError(f"--model {model} is neither a file nor one of {', '.join(known)}.")
    shape = str(architecture.absolute()) if architecture else None
    if described := models.from_file(str(path.absolute()), checkpoint_sha256(path), shape):
        return described
    raise InputError(f"{model} is not a published checkpoint, so add --architecture YML.")
