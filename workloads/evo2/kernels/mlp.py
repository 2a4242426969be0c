"""The MLP's first product and its gate in one kernel, so the two halves never reach memory."""

# Triton compiles these functions itself, with types of its own.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["length", "factor"])
def gated_product(
    normed,
    matrix,
    out,
    length,
    factor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
):
    """`matrix` is (half, inner channel, channel). A program stays, and takes tile after tile."""
    ROWS: tl.constexpr = out.block_shape[0]
    COLUMNS: tl.constexpr = out.block_shape[1]
    DEPTH: tl.constexpr = normed.block_shape[1]
    ACROSS: tl.constexpr = (INNER + COLUMNS - 1) // COLUMNS
    BAND: tl.constexpr = 16  # tiles down that go across together, to share the cache
    down = tl.cdiv(length, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum(down - top, BAND)
        row, column = (top + within % height) * ROWS, within // height * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range((WIDTH + DEPTH - 1) // DEPTH):
            weights = matrix.load([0, column, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(normed.load([row, step * DEPTH]), weights.T, both)
        left, right = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out.store([row, column], (left * right * factor).to(tl.float16))
