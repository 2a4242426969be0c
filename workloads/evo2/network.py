"""Evo 2's structure, written once for every device and precision.

A window is a prefix and one of several suffixes, each cut into chunks. A block runs over the prefix
once, and over each suffix from the state that the prefix left. The operations behind a window, and
their shapes, follow from that window alone, so its bits cannot depend on what is scored beside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from workloads.evo2.operations import Cache, Operand, Operations, Update
from workloads.evo2.weights import (
    Attention,
    Block,
    Hyena,
    Input,
    LongFilter,
    MediumFilter,
    ShortFilter,
    Weights,
)

_WORTH_SHARING = 6  # openings in a suffix; below that the extra launches cost more


@dataclass
class Chunk:
    start: int  # in the window
    stream: Tensor  # float32
    update: Update | None = None
    tokens: Tensor | None = None  # while the stream is no more than their embeddings


class HyenaState(NamedTuple):
    history: Tensor  # the last projected rows
    modes: Tensor  # of a long filter; empty for the others


State = HyenaState | Cache


@dataclass(frozen=True)
class Network:
    weights: Weights
    operations: Operations
    head_operations: Operations  # float32-grade in either precision

    def run(
        self,
        blocks: int,
        prefix: Tensor,
        suffixes: Sequence[Tensor] = (),
        tails: Sequence[int] = (),
    ) -> list[list[Chunk]]:
        """The chunks of the prefix, then of each suffix, after the first `blocks` blocks.

        The suffixes are equally long. After its first base, suffix i equals suffix `tails[i]`.
        """
        wanted = self.weights.blocks[:blocks]
        stem = list(takewhile(_has_finite_reach, wanted))
        trunk, *branches = self._run_stem(stem, prefix, suffixes, tails)
        self._run_blocks(wanted[len(stem) :], trunk, branches)
        return [trunk, *branches]

    def settled(self, chunk: Chunk) -> Tensor:
        """The chunk's stream, with no update left to add."""
        if chunk.update:
            self._norm(self.operations, chunk, self.weights.head)
        return chunk.stream

    def log_probabilities(self, chunk: Chunk) -> Tensor:
        """Of each next token."""
        head, operations = self.weights.head, self.head_operations
        logits = operations.multiply(self._norm(operations, chunk, head), head.matrix)
        return (logits * head.matrix.scale).log_softmax(1)

    def _run_stem(
        self, stem: list[Block], prefix: Tensor, suffixes: Sequence[Tensor], tails: Sequence[int]
    ) -> list[list[Chunk]]:
        """In these blocks a suffix's first base reaches only its opening rows.

        The later rows come from a pass with a zero in that base's place, which SNVs have in common.
        """
        reach = 1 + sum(block.mixer.history for block in stem if isinstance(block.mixer, Hyena))
        sharing = stem and all(len(suffix) > _WORTH_SHARING * reach for suffix in suffixes)
        trunk, start = self._embed(prefix, 0), len(prefix)
        openings = [self._embed(each[:reach] if sharing else each, start) for each in suffixes]
        self._run_blocks(stem, trunk, openings)
        if not sharing:
            return [trunk, *openings]
        shared = {tail: self._embed(pad(suffixes[tail][1:], (1, 0)), start) for tail in set(tails)}
        for chunks in shared.values():
            self._run_blocks(stem, chunks, [])
        return [trunk, *map(self._overlay, openings, [shared[tail] for tail in tails])]

    def _overlay(self, opening: list[Chunk], whole: list[Chunk]) -> list[Chunk]:
        """A copy of `whole` that begins with the opening's rows."""
        copies = [Chunk(chunk.start, self.settled(chunk).clone()) for chunk in whole]
        for chunk, copy in zip(opening, copies, strict=False):
            copy.stream[: len(chunk.stream)] = self.settled(chunk)
        return copies

    def _run_blocks(
        self, blocks: list[Block], trunk: list[Chunk], branches: list[list[Chunk]]
    ) -> None:
        length = max(chunk.start + len(chunk.stream) for chunk in chain(trunk, *branches))
        for block in blocks:
            fork = self._advance(block, trunk, self._first_state(block.mixer, length))
            for branch in branches:
                self._advance(block, branch, fork)
            del fork  # two blocks' keys and values need not fit at once

    def _advance(self, block: Block, chunks: list[Chunk], state: State) -> State:
        operations, mixer = self.operations, block.mixer
        for chunk in chunks:
            if isinstance(mixer, Attention):
                assert isinstance(state, Cache)
                rows = self._project(chunk, block.mixer_in)
                mixed = operations.attend(rows, mixer, state, chunk.start)
            else:
                assert isinstance(state, HyenaState)
                rows = self._project(chunk, block.mixer_in, state.history)
                mixed, state = self._hyena(rows, mixer, state.modes)
            chunk.update, chunk.tokens = operations.update(mixed, block.mixer_out), None
            normed = self._norm(operations, chunk, block.mlp.first)
            chunk.update = operations.mlp(chunk.stream, normed, block.mlp)
        return state

    def _hyena(self, rows: Tensor, hyena: Hyena, modes: Tensor) -> tuple[Operand, HyenaState]:
        operations, taps = self.operations, hyena.input_taps
        match hyena.filter:
            case ShortFilter():
                mixed = operations.short_filter(rows, taps, hyena.filter)
            case MediumFilter():
                mixed = operations.medium_filter(rows, taps, hyena.filter)
            case LongFilter():
                mixed, modes = operations.long_filter(rows, taps, hyena.filter, modes)
        return operations.operand(mixed), HyenaState(rows[-hyena.history :], modes)

    def _norm(self, operations: Operations, chunk: Chunk, weights: Input) -> Tensor:
        update, chunk.update = chunk.update, None
        epsilon = self.weights.architecture.epsilon
        return operations.add_and_norm(chunk.stream, update, weights.gain, epsilon)

    def _project(self, chunk: Chunk, weights: Input, history: Tensor | None = None) -> Tensor:
        """The stream, normalised and projected, below any earlier rows."""
        operations, earlier = self.operations, 0 if history is None else history.shape[0]
        rows = self._rows(earlier + chunk.stream.shape[0], weights.matrix.values.shape[0])
        if history is not None:
            rows[:earlier] = history
        if chunk.tokens is None:
            operations.multiply(
                self._norm(operations, chunk, weights), weights.matrix, rows[earlier:]
            )
        else:  # the first block has only one row to project for each byte
            table = self._project(Chunk(0, self.weights.embedding[:256]), weights)
            torch.index_select(table, 0, chunk.tokens, out=rows[earlier:])
        return rows

    def _embed(self, tokens: Tensor, start: int) -> list[Chunk]:
        size = self.operations.chunk
        pieces = {start + at: tokens[at : at + size] for at in range(0, len(tokens), size)}
        return [Chunk(at, self.weights.embedding[each], tokens=each) for at, each in pieces.items()]

    def _first_state(self, mixer: Hyena | Attention, length: int) -> State:
        architecture, operations = self.weights.architecture, self.operations
        if isinstance(mixer, Hyena):
            modes = architecture.modes if isinstance(mixer.filter, LongFilter) else 0
            return HyenaState(
                self._rows(mixer.history, 3 * architecture.width).zero_(),
                mixer.input_taps.new_zeros(modes, architecture.width),
            )
        positions = torch.arange(length, dtype=torch.float32, device=mixer.frequencies.device)
        angles = torch.outer(positions / architecture.position_divisor, mixer.frequencies)
        shape = (operations.parts, architecture.heads, length, architecture.head_width)
        keys = angles.new_empty(shape, dtype=operations.operand_dtype)
        return Cache(keys, torch.empty_like(keys), angles.cos(), angles.sin())

    def _rows(self, count: int, width: int) -> Tensor:
        return self.weights.embedding.new_empty(count, width, dtype=self.operations.product_dtype)


def _has_finite_reach(block: Block) -> bool:
    return isinstance(block.mixer, Hyena) and not isinstance(block.mixer.filter, LongFilter)
