"""A model in a config: its architecture, its pinned weights, and the losses it must reproduce."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, field_validator

from launchers.platforms import Settings
from orchestrator.config import shipped
from orchestrator.config.sources import LocalPath, Sha256, Source, beside_config
from workloads.errors import JobError
from workloads.evo2.architecture import Architecture
from workloads.evo2.architecture import shipped as shipped_architecture


class HubFile(Settings):
    repo: str
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")
    """A commit, not a branch. `study pin` finds it."""
    file: str
    sha256: Sha256


class LocalFile(Settings):
    path: LocalPath
    sha256: Sha256


class Seeded(Settings):
    """Random weights, for trying the machinery. Their scores mean nothing."""

    seed: int = Field(ge=0)


def _kind(weights: Any) -> str:
    keys = weights if isinstance(weights, dict) else getattr(weights, "__dict__", ())
    return "<seeded>" if "seed" in keys else "<file>" if "path" in keys else "<hub>"


Weights = Annotated[
    Annotated[HubFile, Tag("<hub>")]
    | Annotated[LocalFile, Tag("<file>")]
    | Annotated[Seeded, Tag("<seeded>")],
    Discriminator(_kind),
]


class Model(Settings):
    name: str
    architecture: dict[str, Any]
    """A shipped model's name, a YAML file in Arc's format, or that file's keys."""
    weights: Weights
    prompts: Source | None = None
    """The forward test's sequences, in a `Sequence` column. Generated if left out."""
    mean_loss: float | None = None
    mean_loss_tolerance: float = Field(default=1e-3, gt=0)
    float32_losses: list[float] | None = None

    @property
    def random_weights(self) -> bool:
        return isinstance(self.weights, Seeded)

    @property
    def is_demo(self) -> bool:
        """The shipped one, which any CPU can run, and not just a model of that name."""
        return self == Model.model_validate(_by_name("demo"))

    @field_validator("architecture", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _readable(cls, architecture: Any, info: ValidationInfo) -> Any:
        if isinstance(architecture, str):
            architecture = _read_architecture(architecture, info)
        if not isinstance(architecture, dict):
            raise ValueError("expected the keys of Arc's YAML, such as hidden_size")
        try:
            Architecture.from_arc(architecture)
        except JobError as error:
            raise ValueError(str(error)) from error
        return architecture


def _read_architecture(name: str, info: ValidationInfo) -> Any:
    if name in shipped.part("models"):
        return shipped_architecture(name)
    try:
        return yaml.safe_load(beside_config(Path(name), info).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {name}: {error}") from error


def _by_name(model: Any) -> Any:
    if not isinstance(model, str):
        return model
    known = shipped.part("models")
    if model not in known:
        raise ValueError(f"{model!r} is not a shipped model; choose from {', '.join(known)}")
    return {"name": model, "architecture": model, **known[model]}


NamedModel = Annotated[Model, BeforeValidator(_by_name, json_schema_input_type=str | Model)]


def from_file(path: str, sha256: str, architecture: str | None) -> dict[str, Any] | None:
    """A checkpoint on disk. A copy of a shipped one keeps that one's architecture and gates."""
    model: dict[str, Any] = {"name": f"sha256-{sha256[:12]}"}
    for name, known in shipped.part("models").items():
        if known["weights"].get("sha256") == sha256:
            model = _by_name(name)
    if architecture:
        model["architecture"] = architecture
    model["weights"] = {"path": path, "sha256": sha256}
    return model if "architecture" in model else None
