"""Exon embeddings, and the published two-layer classifier rebuilt from its weights alone."""

import base64
import json
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import linear

from workloads import records
from workloads.errors import JobError
from workloads.evo2.interface import Model
from workloads.job import EXONS_FILE, Precision
from workloads.records import RECORDS_FILE
from workloads.scoring import require_finite

HIDDEN_UNITS = 1024


class Classifier:
    """Linear, ReLU, linear, sigmoid; in float64 on the CPU, so it adds no drift of its own."""

    def __init__(self, weights: Path | int, features: int) -> None:
        shapes = {
            "fc_layers.0.weight": (HIDDEN_UNITS, features),
            "fc_layers.0.bias": (HIDDEN_UNITS,),
            "fc_layers.2.weight": (1, HIDDEN_UNITS),
            "fc_layers.2.bias": (1,),
        }
        tensors = _generate(weights, shapes) if isinstance(weights, int) else _read(weights, shapes)
        self._tensors = [tensors[name].double() for name in shapes]

    def probability(self, embedding: NDArray[np.float32]) -> float:
        hidden = linear(torch.from_numpy(embedding).double(), *self._tensors[:2]).relu()
        return linear(hidden, *self._tensors[2:]).sigmoid().item()


def run_exons(
    model: Model, classifier: Classifier, block: int, precision: Precision, folder: Path
) -> None:
    path = folder / RECORDS_FILE
    recorded = {record["index"] for record in records.read(path, "exon")}
    for index, strands in enumerate(json.loads((folder / EXONS_FILE).read_text())):
        if index in recorded:
            continue
        embedding = np.concatenate([model.embed(strand.encode(), block) for strand in strands])
        probability = classifier.probability(embedding)
        require_finite([probability, *embedding.tolist()], precision)
        encoded = base64.b64encode(embedding.astype("<f4").tobytes()).decode()
        records.append(path, "exon", index=index, probability=probability, embedding=encoded)


def _generate(seed: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    random = np.random.default_rng(seed)
    return {
        name: torch.from_numpy(random.normal(0, shape[-1] ** -0.5, shape))
        for name, shape in shapes.items()
    }


def _read(path: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    # Installed only for jobs that bring a classifier.
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise JobError(f"The exon classifier is not a safetensors file: {error}") from error
    for name, shape in shapes.items():
        if name not in tensors:
            raise JobError(f"The exon classifier has no tensor {name}.")
        if tensors[name].shape != shape:
            raise JobError(
                f"The exon classifier's {name} has shape {tuple(tensors[name].shape)}, "
                f"but this model needs {shape}."
            )
    if more := sorted(name for name in tensors.keys() - shapes if name.startswith("fc_layers.")):
        raise JobError(f"The exon classifier has more than two layers: {', '.join(more)}.")
    return tensors
