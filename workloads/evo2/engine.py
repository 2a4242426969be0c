"""Scores and embeddings from our own forward pass."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workloads.errors import JobError
from workloads.evo2.architecture import VOCABULARY
from workloads.evo2.footprint import sites_at_once, suffixes_at_once
from workloads.evo2.interface import Site
from workloads.evo2.lanes import Download, Lane
from workloads.evo2.network import Chunk, Network
from workloads.evo2.operations import Operations
from workloads.evo2.weights import Weights
from workloads.windows import generated_sequence

_LONGEST_REPLAYED = 1536  # Python's launches lag an H100 at a window of 1,000, and not at 2,048


class Engine:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._device = network.weights.embedding.device
        self._blocks = len(network.weights.blocks)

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
        # This also waits for the GPU, so that the lanes find the weights ready.
        body.calibrate(lambda: engine.score_long(generated_sequence(256)))
        return engine

    def with_precision(self, precision: str) -> "Engine":
        return self.create(self.network.weights, precision)

    def score(self, sites: Iterable[Site]) -> Iterator[list[float]]:
        lanes = [Lane(self._device, index) for index in range(2)]
        # One site stays queued on the GPU while the caller handles the one before it.
        queued: deque[Download] = deque()
        for index, (prefix, suffixes) in enumerate(sites):
            lane = lanes[index % sites_at_once(len(prefix) + len(suffixes[0]))]
            step = suffixes_at_once(len(suffixes[0]))
            groups = [suffixes[at : at + step] for at in range(0, len(suffixes), step)]
            with lane.entered():
                means = [self._start(lane, prefix, group) for group in groups]
                queued.append(Download(torch.cat(means)))
            if len(queued) > 1:
                yield queued.popleft().wait()
        yield from (download.wait() for download in queued)

    @torch.inference_mode()
    def score_long(self, sequence: bytes) -> float:
        tokens = self._tokens(sequence)
        (chunks,) = self.network.run(self._blocks, tokens)
        return self._total(chunks, tokens)[0].item() / (len(sequence) - 1)

    @torch.inference_mode()
    def embed(self, sequence: bytes, block: int) -> NDArray[np.float32]:
        if not 0 <= block <= (last := self._blocks - 1):
            raise JobError(f"The model has blocks 0 to {last}, so there is no block {block}.")
        (chunks,) = self.network.run(block + 1, self._tokens(sequence))
        return self.network.settled(chunks[-1])[-1].cpu().numpy().copy()

    @torch.inference_mode()
    def _start(self, lane: Lane, prefix: bytes, suffixes: Sequence[bytes]) -> Tensor:
        """Queues the work for these windows' scores."""
        lengths = tuple(map(len, (prefix, *suffixes)))
        later_bases = [suffix[1:] for suffix in suffixes]
        tails = tuple(map(later_bases.index, later_bases))
        means = partial(self._means, lengths, tails)
        tokens = self._tokens(b"".join((prefix, *suffixes)))
        if lengths[0] + lengths[1] > _LONGEST_REPLAYED:
            return means(tokens)
        return lane.replay(means, tokens, shape=(lengths, tails))

    def _means(self, lengths: Sequence[int], tails: Sequence[int], tokens: Tensor) -> Tensor:
        prefix, *suffixes = tokens.split_with_sizes(lengths)
        trunk, *branches = self.network.run(self._blocks, prefix, suffixes, tails)
        shared, after_prefix = self._total(trunk, prefix)
        means = [
            (shared + after_prefix[suffix[:1]] + self._total(branch, suffix)[0])
            / (len(prefix) + len(suffix) - 1)
            for branch, suffix in zip(branches, suffixes, strict=True)
        ]
        return torch.cat(means)

    def _total(self, chunks: list[Chunk], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The summed log-probability of all but the first token, and the odds of what follows."""
        total = tokens.new_zeros(1, dtype=torch.float64)
        predictions = total.new_zeros(1, VOCABULARY)  # nothing predicts a contig's first base
        for chunk in chunks:
            predictions = self.network.log_probabilities(chunk)
            following = tokens[chunk.start - chunks[0].start + 1 :][: len(predictions)]
            total += predictions.gather(1, following[:, None]).sum(dtype=torch.float64)
        return total, predictions[-1]

    def _tokens(self, sequence: bytes) -> Tensor:
        # Sent as bytes, since CUDA may wait for the GPU before a copy of over 64 KiB.
        tokens = torch.from_numpy(np.frombuffer(sequence, np.uint8).copy())
        return tokens.to(self._device, non_blocking=True).long()
