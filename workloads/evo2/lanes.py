"""CUDA streams that score sites side by side, and CUDA graphs for sites that Python would slow."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Computation = Callable[[Tensor], Tensor]

_MOST_GRAPHS = 16

# Dropping a graph frees its stream's cuBLAS workspace, which any other graph there would still use.
_recorders: "WeakValueDictionary[object, Lane]" = WeakValueDictionary()


class _Graph(NamedTuple):
    launches: torch.cuda.CUDAGraph
    tokens: Tensor
    result: Tensor


class Lane:
    """Sites in two lanes fill the gaps in each other's kernels, and share no sums."""

    def __init__(self, device: torch.device, index: int) -> None:
        self._stream = _stream(device, index) if device.type == "cuda" else None
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    def entered(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def replay(self, compute: Computation, tokens: Tensor, shape: Hashable) -> Tensor:
        """`compute(tokens)`, from a graph once a shape recurs. The shape must fix every launch."""
        if shape not in self._graphs:
            if shape not in self._seen or not self._may_record():
                self._seen.add(shape)
                return compute(tokens)
            self._graphs[shape] = self._record(compute, torch.empty_like(tokens))
        graph = self._graphs[shape]
        graph.tokens.copy_(tokens)
        graph.launches.replay()
        return graph.result.clone()  # the lane's graphs share their memory

    def _may_record(self) -> bool:
        if not self._stream or len(self._graphs) == _MOST_GRAPHS:
            return False
        return _recorders.setdefault(self._stream, self) is self

    def _record(self, compute: Computation, tokens: Tensor) -> _Graph:
        launches = torch.cuda.CUDAGraph()
        pool = next((graph.launches.pool() for graph in self._graphs.values()), None)
        # On the lane's own stream, or two lanes' graphs would share a cuBLAS workspace.
        with torch.cuda.graph(launches, pool, self._stream, capture_error_mode="thread_local"):
            return _Graph(launches, tokens, compute(tokens))


class Download:
    """Numbers on their way from the device. Waits for them alone, not for later work."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        if self._arrival:
            self._arrival.synchronize()
        return self._values.tolist()


@cache  # every new stream would keep a cuBLAS workspace for good
def _stream(device: torch.device, _index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
