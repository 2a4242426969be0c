"""Random weights that behave like a model's, and are the same bits on every device."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from workloads.evo2.architecture import Architecture
from workloads.evo2.checkpoint import stored_dtype

_OUTPUT_MATRICES = ("out_filter_dense.weight", "out_proj.weight", "l3.weight")


class SeededTensors(Mapping[str, torch.Tensor]):
    """A checkpoint whose tensors are made when they are asked for.

    Each row of a matrix is a different stretch of one pool of normal numbers, so billions of
    weights cost a few million draws. NumPy promises never to change RandomState's numbers.
    """

    def __init__(self, architecture: Architecture, seed: int, device: str) -> None:
        self._architecture = architecture
        self._shapes = architecture.tensor_shapes()
        self._seed = seed
        size = 256 * max(3 * architecture.width, architecture.mlp_width)
        pool = self._random("pool").standard_normal(size)
        self._pool = torch.tensor(pool, dtype=torch.float32, device=device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, name: str) -> torch.Tensor:
        values = self._matrix(name) if len(self._shapes[name]) == 2 else self._vector(name)
        return values.float().to(self._pool.device, stored_dtype(name))

    def _random(self, name: str) -> np.random.RandomState:
        return np.random.RandomState(zlib.crc32(f"{self._seed} {name}".encode()))

    def _matrix(self, name: str) -> torch.Tensor:
        rows, columns = self._shapes[name]
        stretches = self._pool.unfold(0, columns, 1)
        random, spacing = self._random(name), len(stretches) // rows
        starts = random.permutation(rows) * spacing + random.randint(spacing, size=rows)
        normal = stretches[torch.from_numpy(starts)]
        if name == "embedding_layer.weight":
            return normal
        if name.endswith("residues"):
            # Slow modes add up more inputs, so they get smaller residues.
            rates = -self._vector(name.replace("residues", "log_poles"))[..., 0]
            return normal.cpu() * (rates / columns).sqrt()
        return normal.mul_((0.1 if name.endswith(_OUTPUT_MATRICES) else 1) * columns**-0.5)

    def _vector(self, name: str) -> torch.Tensor:
        shape, random = self._shapes[name], self._random(name)
        normal = random.standard_normal(shape)
        match name.rpartition(".")[2]:
            case "scale":
                # The tied embedding gives the current token a logit of up to width times gain.
                gain = 8 / self._architecture.width if name == "norm.scale" else 1
                values = gain * (1 + 0.1 * normal)
            case "bias":
                values = 0.05 * normal
            case "D":
                values = 0.5 * normal
            case "log_poles":
                values = -(10 ** random.uniform(-4, 0, shape))
            case "inv_freq":
                values = self._architecture.rotary_base ** -(np.arange(shape[0]) / shape[0])
            case _:
                values = normal * shape[-1] ** -0.5
        return torch.from_numpy(values)
