"""Rotary positions, and causal attention of a chunk over every key up to its own.

With two parts, each product is the three largest of the four products of parts.
"""

# Triton compiles these functions itself, with types of its own.
# mypy: ignore-errors

import triton
import triton.language as tl

from workloads.evo2.kernels.rows import store_parts


@triton.jit(do_not_specialize=["length", "start", "capacity"])
def rotate(
    rows,
    cos,
    sin,
    queries,
    keys,
    values,
    length,
    start,
    capacity,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Sorts rows into (part, head, position, channel), turning the queries and keys."""
    HALF: tl.constexpr = HEAD // 2
    WIDTH: tl.constexpr = HEADS * HEAD
    head = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, HALF)[None, :]
    inside = row < length
    cos = tl.load(cos + (start + row) * HALF + channel, inside)
    sin = tl.load(sin + (start + row) * HALF + channel, inside)
    for third in tl.static_range(3):
        source = rows + row * (3 * WIDTH) + third * WIDTH + head * HEAD + channel
        first = tl.load(source, inside).to(tl.float32)
        second = tl.load(source + HALF, inside).to(tl.float32)
        if third < 2:
            first, second = first * cos - second * sin, first * sin + second * cos
        if third == 0:
            target, positions = queries + row * HEAD, length.to(tl.int64)
        else:
            target = (keys if third == 1 else values) + (start + row) * HEAD
            positions = capacity.to(tl.int64)
        target += head * positions * HEAD + channel
        store_parts(target, first, inside, positions * WIDTH, PARTS)
        store_parts(target + HALF, second, inside, positions * WIDTH, PARTS)


@triton.jit
def _tile(tensor, head, position, HEADS: tl.constexpr, PARTS: tl.constexpr):
    parts = ()
    for part in tl.static_range(PARTS):
        tile = tensor.load([part * HEADS + head, position, 0])
        parts += (tile.reshape(tile.shape[1], tile.shape[2]),)
    return parts


@triton.jit
def _absorb(
    state,
    query,
    keys,
    values,
    head,
    scale,
    position,
    first,
    end,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """The running softmax, taken over keys `first` to `end`."""
    mixed, total, shift = state
    for at in range(first, end, KEYS):
        key = _tile(keys, head, at, HEADS, PARTS)
        if PARTS == 1:
            logits = tl.dot(query[0], key[0].T)
        else:
            small = tl.dot(query[1], key[0].T, tl.dot(query[0], key[1].T))
            logits = tl.dot(query[0], key[0].T, small)
        if MASKED:
            logits = tl.where(at + tl.arange(0, KEYS)[None, :] <= position, logits, -float("inf"))
        # The largest weight is 2**14, not 1, so that small ones keep their digits in float16.
        new_shift = tl.maximum(shift, tl.max(logits, 1) * scale - 14)
        weights = tl.exp2(logits * scale - new_shift[:, None])
        fade = tl.exp2(shift - new_shift)
        total, shift = total * fade + tl.sum(weights, 1), new_shift
        value = _tile(values, head, at, HEADS, PARTS)
        high = weights.to(tl.float16)
        if PARTS == 1:
            mixed = tl.dot(high, value[0], mixed * fade[:, None])
        else:
            # Tensor cores round their sums towards zero, so the long sum is kept out of them.
            low = (weights - high.to(tl.float32)).to(tl.float16)
            added = tl.dot(high, value[0], tl.dot(low, value[0], tl.dot(high, value[1])))
            mixed = tl.fma(mixed, fade[:, None], added)
    return mixed, total, shift


@triton.jit(do_not_specialize=["length", "start"])
def attend(
    queries,
    keys,
    values,
    logit_scale,
    out,
    length,
    start,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    head = tl.program_id(1)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES  # the longest work goes first
    row = top + tl.arange(0, QUERIES)[:, None]
    query = _tile(queries, head, top, HEADS, PARTS)
    scale = tl.load(logit_scale + head) * 1.4426950408889634  # for exp2
    state = (
        tl.zeros((QUERIES, HEAD), tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.full((QUERIES,), -float("inf"), tl.float32),
    )
    bounds = (0, (start + top) // KEYS * KEYS, start + tl.minimum(top + QUERIES, length))
    for masked in tl.static_range(2):
        first, end = bounds[masked], bounds[masked + 1]
        state = _absorb(
            state, query, keys, values, head, scale, start + row, first, end,
            HEADS, PARTS, KEYS, masked,
        )  # fmt: skip
    mixed, total, _ = state
    target = out + row * (PARTS * HEADS * HEAD) + head * HEAD + tl.arange(0, HEAD)[None, :]
    store_parts(target, mixed / total[:, None], row < length, HEADS * HEAD, PARTS)
