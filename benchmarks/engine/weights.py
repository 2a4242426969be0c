"""Changed views of a checkpoint's tensors, computed one tensor at a time."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from workloads.evo2.architecture import Architecture
from workloads.evo2.checkpoint import Tensors

_READS_STREAM = ("embedding_layer.weight", "projections.weight", "Wqkv.weight")
_WRITES_STREAM = ("scale", "bias", "out_filter_dense.weight", "out_proj.weight")


class _Changed(Mapping[str, Tensor]):
    def __init__(self, tensors: Tensors, change: Callable[[str, Tensor], Tensor]) -> None:
        self._tensors, self._change = tensors, change

    def __getitem__(self, name: str) -> Tensor:
        return self._change(name, self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def permuted(tensors: Tensors, architecture: Architecture) -> Tensors:
    """The same function with its hidden and MLP channels shuffled, so its sums change order."""

    def order(name: str, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.manual_seed(zlib.crc32(name.encode())))

    hidden = order("hidden", architecture.width)

    def change(name: str, tensor: Tensor) -> Tensor:
        if ".mlp." in name:
            inner = order(name.partition(".mlp.")[0], architecture.mlp_width)
            return tensor[hidden][:, inner] if ".l3." in name else tensor[inner][:, hidden]
        if name.endswith(_READS_STREAM):
            return tensor[:, hidden]
        return tensor[hidden] if name.endswith(_WRITES_STREAM) else tensor

    return _Changed(tensors, change)


def with_extreme_ranges(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Ranges like the real 7B's: dominant channels, tiny and huge inner values, a huge stream."""
    kinds = architecture.kinds
    medium, long = kinds.index("medium"), kinds.index("long")
    late = len(kinds) - 1 - kinds[::-1].index("long")
    powers = {
        f"blocks.{medium}.pre_norm.scale": -12,
        f"blocks.{medium}.out_filter_dense.weight": 36,
        f"blocks.{long}.post_norm.scale": 17,
        f"blocks.{long}.mlp.l3.weight": -34,
        f"blocks.{late}.pre_norm.scale": 14,
        f"blocks.{late}.post_norm.scale": 20,
    }

    def change(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor * 2.0 ** powers.get(name, 0)
        if name == "blocks.0.mlp.l3.weight":
            tensor[: max(2, architecture.width // 512)] *= 128
        return tensor

    return _Changed(tensors, change)
