"""The model's few operations in plain float32 PyTorch. `kernels` has their GPU forms.

Tensors are (time, channel) throughout.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from workloads.evo2.weights import (
    Attention,
    LongFilter,
    Matrix,
    MediumFilter,
    Mlp,
    Output,
    ShortFilter,
)

_SCAN_STEP = 64


class Operand(NamedTuple):
    """Rows on their way into a matrix product: the sum of their parts, times `row_scale`."""

    parts: Tensor  # (time, part, channel)
    row_scale: Tensor


class Update(NamedTuple):
    """A product that has yet to be added to the stream, which the next norm does in passing."""

    product: Tensor
    row_scale: Tensor
    weights: Output


class Cache(NamedTuple):
    """One attention block's view of a whole window."""

    keys: Tensor  # (part, head, position, channel), like the values
    values: Tensor
    cos: Tensor  # (position, frequency), like the sines
    sin: Tensor


class Operations:
    chunk = 1024  # rows at a time
    parts = 1
    operand_dtype = torch.float32
    product_dtype = torch.float32

    def add_and_norm(
        self, stream: Tensor, update: Update | None, gain: Tensor, epsilon: float
    ) -> Tensor:
        """Adds to the stream in place, and returns an operand's parts."""
        if update:
            product, row_scale, weights = update
            stream += product * row_scale[:, None] * weights.matrix.scale + weights.bias
        size = stream.square().mean(1, keepdim=True).sqrt()
        return (stream / (size + epsilon) * gain)[:, None]

    def multiply(self, parts: Tensor, matrix: Matrix, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = parts.new_empty(parts.shape[0], matrix.values.shape[0], dtype=self.product_dtype)
        self._multiply(parts, matrix, out)
        return out

    def update(self, operand: Operand, weights: Output) -> Update:
        return Update(self.multiply(operand.parts, weights.matrix), operand.row_scale, weights)

    def mlp(self, stream: Tensor, normed: Tensor, weights: Mlp) -> Update | None:
        """What the MLP adds to the stream, unless it has been added already."""
        rows = self.multiply(normed, weights.first.matrix)
        gelu_unit = weights.first.matrix.scale.chunk(2)[0] if weights.gelu else None
        return self.update(self.gate(rows, gelu_unit), weights.second)

    def operand(self, rows: Tensor) -> Operand:
        return Operand(rows[:, None], rows.new_ones(len(rows)))

    def gate(self, rows: Tensor, gelu_unit: Tensor | None) -> Operand:
        """The product of the rows' halves. GELU needs to know what the left one counts in."""
        left, right = rows.chunk(2, 1)
        if gelu_unit is not None:
            left = functional.gelu(left * gelu_unit) / gelu_unit
        return self.operand(left * right)

    def short_filter(self, rows: Tensor, input_taps: Tensor, weights: ShortFilter) -> Tensor:
        """Like the other filters, takes rows that begin with the block's history."""
        gate, gated = _gates(rows, input_taps)
        return gate[len(weights.taps) - 1 :] * _convolve(gated, weights.taps)

    def medium_filter(self, rows: Tensor, input_taps: Tensor, weights: MediumFilter) -> Tensor:
        gate, gated = _gates(rows, input_taps)
        groups, reach = weights.taps.shape
        taps = weights.taps.flip(1).repeat_interleave(gated.shape[1] // groups, 0)
        filtered = functional.conv1d(gated[1:].T, taps[:, None], groups=len(taps)).T
        return gate[reach:] * (filtered + weights.skip * gated[reach:])

    def long_filter(
        self, rows: Tensor, input_taps: Tensor, weights: LongFilter, modes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Also returns the modes after the last row. Each is pole * itself + the gated input."""
        gate, gated = _gates(rows, input_taps)
        lags = torch.arange(_SCAN_STEP + 1, device=rows.device)
        # (channel, lag, mode), and contiguous so that the products below run in one batch
        powers = (weights.log_poles.T[:, None] * lags[:, None]).exp().contiguous()
        responses = powers * weights.residues.T[:, None]
        toeplitz = responses.sum(2)[:, lags[:, None] - lags].tril()
        state, pieces = modes.T[..., None].contiguous(), []
        for piece in torch.split(gated.T[..., None].contiguous(), _SCAN_STEP, 1):
            n = piece.shape[1]
            pieces.append(toeplitz[:, :n, :n] @ piece + responses[:, 1 : n + 1] @ state)
            state = powers[:, n, :, None] * state + powers[:, :n].mT @ piece.flip(1)
        filtered = torch.cat(pieces, 1)[..., 0].T
        return gate * (filtered + weights.skip * gated), state[..., 0].T

    def attend(self, rows: Tensor, weights: Attention, cache: Cache, start: int) -> Operand:
        """Writes the rows' keys and values at `start`, and attends to the cache up to each row."""
        end = start + len(rows)
        queries, keys, values = rows.view(len(rows), 3, cache.keys.shape[1], -1).permute(1, 2, 0, 3)
        cos, sin = cache.cos[start:end], cache.sin[start:end]
        cache.keys[0, :, start:end] = _rotate(keys, cos, sin)
        cache.values[0, :, start:end] = values
        mixed = functional.scaled_dot_product_attention(
            (_rotate(queries, cos, sin) * weights.logit_scale[:, None, None])[None],
            cache.keys[:, :, :end],
            cache.values[:, :, :end],
            attn_mask=rows.new_full((len(rows), end), -torch.inf).triu_(start + 1),
            scale=1,
        )
        return self.operand(mixed[0].transpose(0, 1).flatten(1))

    def _multiply(self, parts: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.addmm_(parts[:, 0], matrix.values.T, beta=0, alpha=matrix.factor)


def _convolve(rows: Tensor, taps: Tensor) -> Tensor:
    """One output for each row that has a whole history."""
    reach = len(taps) - 1
    total = rows[reach:] * taps[0]
    for lag in range(1, len(taps)):
        total.addcmul_(rows[reach - lag : -lag], taps[lag])
    return total


def _gates(rows: Tensor, input_taps: Tensor) -> tuple[Tensor, Tensor]:
    output_gate, input_gate, value = _convolve(rows, input_taps).chunk(3, 1)
    return output_gate, input_gate * value


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
