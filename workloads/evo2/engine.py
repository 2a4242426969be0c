"""Scores and embeddings from our own forward pass."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workloads.errors import JobError
from workloads.evo2.architecture import VOCABULARY
from workloads.evo2.footprint import sites_at_once, suffixes_at_once
from workloads.evo2.interface import Site
from workloads.evo2.network import Chunk, Network
from workloads.evo2.operations import Operations
from workloads.evo2.weights import Weights
from workloads.windows import generated_sequence


class Engine:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._device = network.weights.embedding.device

    @classmethod
    def create(cls, weights: Weights, precision: str) -> "Engine":
        if precision not in ("fast", "precise"):
            raise ValueError(f"the engine has no precision {precision!r}")
        if not weights.embedding.is_cuda:
            return cls(Network(weights, Operations(), Operations()))
        # Only a GPU machine has Triton.
        from workloads.evo2.kernels.launcher import Launcher
        from workloads.evo2.kernels.operations import Kernels

        capability = torch.cuda.get_device_capability(weights.embedding.device)
        launcher = Launcher()
        body = Kernels(precision == "precise", capability, launcher)
        engine = cls(Network(weights, body, Kernels(True, capability, launcher)))
        with launcher.compiling():
            engine.score_long(b"ACGT")
        # This also waits for the GPU, so that the side stream finds the weights ready.
        body.calibrate(lambda: engine.score_long(generated_sequence(256)))
        return engine

    def with_precision(self, precision: str) -> "Engine":
        return self.create(self.network.weights, precision)

    def score(self, sites: Iterable[Site]) -> Iterator[list[float]]:
        # One site stays queued on the GPU while the caller handles the one before it.
        queued: deque[_Download] = deque()
        for index, (prefix, suffixes) in enumerate(sites):
            step = suffixes_at_once(len(suffixes[0]))
            groups = [suffixes[at : at + step] for at in range(0, len(suffixes), step)]
            with self._lane(index % sites_at_once(len(prefix) + len(suffixes[0]))):
                queued.append(_Download(torch.cat([self._means(prefix, each) for each in groups])))
            if len(queued) > 1:
                yield queued.popleft().wait()
        yield from (download.wait() for download in queued)

    @torch.inference_mode()
    def score_long(self, sequence: bytes) -> float:
        (chunks,) = self.network.run(sequence, [], len(self.network.weights.blocks))
        return self._total(chunks, sequence)[0].item() / (len(sequence) - 1)

    @torch.inference_mode()
    def embed(self, sequence: bytes, block: int) -> NDArray[np.float32]:
        if not 0 <= block < (blocks := len(self.network.weights.blocks)):
            raise JobError(f"The model has blocks 0 to {blocks - 1}, so there is no block {block}.")
        last = self.network.run(sequence, [], block + 1)[0][-1]
        return self.network.settled(last)[-1].cpu().numpy().copy()

    @torch.inference_mode()
    def _means(self, prefix: bytes, suffixes: Sequence[bytes]) -> Tensor:
        trunk, *branches = self.network.run(prefix, suffixes, len(self.network.weights.blocks))
        shared, after_prefix = self._total(trunk, prefix)
        means = [
            (shared + after_prefix[suffix[0]] + self._total(branch, suffix)[0])
            / (len(prefix) + len(suffix) - 1)
            for branch, suffix in zip(branches, suffixes, strict=True)
        ]
        return torch.cat(means)

    def _total(self, chunks: list[Chunk], sequence: bytes) -> tuple[Tensor, Tensor]:
        """The summed log-probability of all but the first token, and the odds of what follows."""
        tokens = self.network.tokens(sequence)
        total = tokens.new_zeros(1, dtype=torch.float64)
        predictions = total.new_zeros(1, VOCABULARY)  # nothing predicts a contig's first base
        for chunk in chunks:
            predictions = self.network.log_probabilities(chunk)
            following = tokens[chunk.start - chunks[0].start + 1 :][: len(predictions)]
            total += predictions.gather(1, following[:, None]).sum(dtype=torch.float64)
        return total, predictions[-1]

    def _lane(self, index: int) -> AbstractContextManager[object]:
        """Sites on two CUDA streams fill the gaps in each other's kernels, and share no sums."""
        if index == 0 or self._device.type != "cuda":
            return nullcontext()
        return torch.cuda.stream(_side_stream(self._device))


@cache  # every new stream would keep a cuBLAS workspace for good
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Download:
    """Numbers on their way from the device. Waits for them alone, not for later work."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        if self._arrival:
            self._arrival.synchronize()
        return self._values.tolist()
