"""The model's operations on a GPU: float16 operands in one part (`fast`) or two (`precise`)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor  # type: ignore[import-untyped]

from workloads.evo2.footprint import GPU_CHUNK
from workloads.evo2.kernels import attention, filters, mlp
from workloads.evo2.kernels import rows as row_kernels
from workloads.evo2.kernels.launcher import Launcher
from workloads.evo2.operations import Cache, Operand, Operations, Update
from workloads.evo2.weights import (
    FULL,
    Attention,
    LongFilter,
    Matrix,
    MediumFilter,
    Mlp,
    ShortFilter,
)


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By (Hopper, parts). The others must fit the 99 KiB of shared memory that Ada gives a program.
_ATTENTION_TILES = {
    (True, 1): AttentionTiles(128, 64, 4, 2),
    (True, 2): AttentionTiles(128, 64, 8, 2),
    (False, 1): AttentionTiles(128, 64, 8, 2),
    (False, 2): AttentionTiles(64, 32, 4, 2),
}
_H100_PROCESSORS = 132
_FAINT = 2.0**-9  # 32 times the smallest number that float16 holds with all its digits


class Kernels(Operations):
    chunk = GPU_CHUNK
    operand_dtype = torch.float16

    def __init__(self, split: bool, capability: tuple[int, int], launch: Launcher) -> None:
        self.parts = 2 if split else 1
        self.product_dtype = torch.float32 if split else torch.float16
        self._hopper = capability[0] == 9
        self._tiles = _ATTENTION_TILES[self._hopper, self.parts]
        self._launch = launch
        self._faint_mlps: set[int] = set()
        self._calibrating = False
        # Otherwise cuBLAS may keep partial sums in float16, where they would overflow.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def calibrate(self, trial: Callable[[], object]) -> None:
        """Runs a pass over a fixed sequence, to find the MLPs that need a scale for each row."""
        self._calibrating = True
        trial()
        self._calibrating = False

    def add_and_norm(
        self, stream: Tensor, update: Update | None, gain: Tensor, epsilon: float
    ) -> Tensor:
        length, width = stream.shape
        added: tuple[Tensor | None, ...] = (None,) * 4
        if update:
            added = (*update[:2], update.weights.matrix.scale, update.weights.bias)
        out = self._parts(stream, length, width)
        self._launch(
            row_kernels.add_and_norm, (length,), stream, *added, gain, out, epsilon,
            WIDTH=width, PARTS=self.parts, num_warps=8,
        )  # fmt: skip
        return out

    def mlp(self, stream: Tensor, normed: Tensor, weights: Mlp) -> Update | None:
        """On Hopper, `fast` gates inside the first product and adds inside the second.

        Both halves are at most FULL, so their product over FULL fits float16 with no row scale.
        That leaves too few digits for `precise`, and for an MLP that stays far below its bound.
        """
        first, second = weights.first.matrix, weights.second.matrix
        width, inner = second.values.shape
        fusable = self._hopper and self.parts == 1 and not weights.gelu and inner % 8 == 0
        if not fusable or id(weights) in self._faint_mlps:
            return super().mlp(stream, normed, weights)
        length = normed.shape[0]
        gated = normed.new_empty(length, inner)
        self._launch(
            mlp.gated_product, (_H100_PROCESSORS,),
            TensorDescriptor.from_tensor(normed[:, 0], [128, 64]),
            TensorDescriptor.from_tensor(first.values.view(2, inner, width), [2, 128, 64]),
            TensorDescriptor.from_tensor(gated, [128, 128]),
            length, first.factor**2 / FULL,
            WIDTH=width, INNER=inner, num_warps=8, num_stages=4,
        )  # fmt: skip
        if self._calibrating and gated.abs().median() < _FAINT:
            self._faint_mlps.add(id(weights))
            return super().mlp(stream, normed, weights)
        factor = FULL * second.factor * weights.scale
        torch.addmm(stream, gated, second.values.T, torch.float32, alpha=factor, out=stream)
        return None

    def operand(self, rows: Tensor) -> Operand:
        return self._operand(rows, None, gated=False)

    def gate(self, rows: Tensor, gelu_unit: Tensor | None) -> Operand:
        return self._operand(rows, gelu_unit, gated=True)

    def short_filter(self, rows: Tensor, input_taps: Tensor, weights: ShortFilter) -> Tensor:
        taps, width = weights.taps.shape
        length = rows.shape[0] - taps - 1
        out = input_taps.new_empty(length, width)
        span, spans = _spans(length, most=32, multiple=8)
        self._launch(
            filters.short_filter, (_covering(width, 256), spans),
            rows, input_taps, weights.taps, out, length, span,
            WIDTH=width, TAPS=taps, CHANNELS=256, STEP=8, num_warps=4,
        )  # fmt: skip
        return out

    def medium_filter(self, rows: Tensor, input_taps: Tensor, weights: MediumFilter) -> Tensor:
        (groups, taps), (width,) = weights.taps.shape, weights.skip.shape
        length = rows.shape[0] - taps - 2
        out = input_taps.new_empty(length, width)
        span, spans = _spans(length, most=4, multiple=256)
        self._launch(
            filters.medium_filter, (groups * _covering(width // groups, 16), spans),
            rows, input_taps, weights.taps, weights.skip, out, length, span,
            WIDTH=width, GROUP=width // groups, TAPS=taps, PARTS=self.parts + 1, num_warps=1,
        )  # fmt: skip
        return out

    def long_filter(
        self, rows: Tensor, input_taps: Tensor, weights: LongFilter, modes: Tensor
    ) -> tuple[Tensor, Tensor]:
        length, (count, width) = rows.shape[0] - 2, modes.shape
        out = input_taps.new_empty(length, width)
        span, spans = _spans(length, most=16, multiple=8)
        span_modes, last_modes = modes.new_empty(2, spans, count, width)
        for target in (None, out):
            self._launch(
                filters.long_filter, (_covering(width, 64), spans),
                rows, input_taps, weights.log_poles, weights.decays, weights.residues, weights.skip,
                modes, span_modes, last_modes, target, length, span,
                WIDTH=width, MODES=count, CHANNELS=64, STEP=8, num_warps=2,
            )  # fmt: skip
        return out, last_modes[-1]

    def attend(self, rows: Tensor, weights: Attention, cache: Cache, start: int) -> Operand:
        length, tiles = rows.shape[0], self._tiles
        parts, heads, capacity, head = cache.keys.shape
        shape = {"HEADS": heads, "HEAD": head, "PARTS": parts}
        queries = cache.keys.new_empty(parts, heads, length, head)
        self._launch(
            attention.rotate, (heads, _covering(length, 16)),
            rows, cache.cos, cache.sin, queries, cache.keys, cache.values, length, start, capacity,
            **shape, ROWS=16,
        )  # fmt: skip
        out = self._parts(rows, length, heads * head)
        self._launch(
            attention.attend, (_covering(length, tiles.queries), heads),
            _tiled(queries, length, tiles.queries),
            _tiled(cache.keys, start + length, tiles.keys),
            _tiled(cache.values, start + length, tiles.keys),
            weights.logit_scale, out, length, start,
            **shape, QUERIES=tiles.queries, KEYS=tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        # An average of values is no larger than they are, so it needs no scale of its own.
        return Operand(out, cache.cos.new_ones(length))

    def _multiply(self, parts: Tensor, matrix: Matrix, out: Tensor) -> None:
        if self.parts == 1:
            super()._multiply(parts, matrix, out)
            return
        values, factor = matrix.values.T, matrix.factor
        for beta, part in enumerate(parts.unbind(1)):  # the second product adds to the first
            torch.addmm(out, part, values, torch.float32, beta=beta, alpha=factor, out=out)

    def _operand(self, rows: Tensor, gelu_unit: Tensor | None, gated: bool) -> Operand:
        length, width = rows.shape[0], rows.shape[1] // (2 if gated else 1)
        out = self._parts(rows, length, width)
        row_scale = rows.new_empty(length, dtype=torch.float32)
        self._launch(
            row_kernels.operand, (length,), rows, gelu_unit, out, row_scale,
            WIDTH=width, PARTS=self.parts, GATED=gated, num_warps=16 if gated else 8,
        )  # fmt: skip
        return Operand(out, row_scale)

    def _parts(self, like: Tensor, length: int, width: int) -> Tensor:
        return like.new_empty(length, self.parts, width, dtype=self.operand_dtype)


def _covering(count: int, size: int) -> int:
    return -(-count // size)


def _spans(length: int, most: int, multiple: int) -> tuple[int, int]:
    """The length and number of the spans of time that run side by side."""
    span = _covering(length, most * multiple) * multiple
    return span, _covering(length, span)


def _tiled(heads: Tensor, positions: int, tile: int) -> TensorDescriptor:
    """Reads past `positions` give zeros, not what an earlier suffix left there."""
    visible = heads.flatten(0, 1)[:, :positions]
    return TensorDescriptor.from_tensor(visible, [1, tile, heads.shape[-1]])
