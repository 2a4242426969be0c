"""Hyena's three filters, each fused with the input filter and both gates.

A program takes a block of channels through a span of time. In the short and long filters a thread
owns its channels outright, and tuples of vectors keep their taps and state in its registers.
"""

# Triton compiles these functions itself, with types of its own.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _vectors(pointers, inside, available, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """COUNT loads, WIDTH apart, all issued before any is needed."""
    loaded = ()
    for index in tl.static_range(COUNT):
        loaded += (tl.load(pointers + index * WIDTH, inside & (index < available), 0),)
    return loaded


@triton.jit
def _gates(rows, taps, AT: tl.constexpr):
    """The output gate and the gated input, from rows AT to AT + 2 of three vectors each."""
    filtered = ()
    for third in tl.static_range(3):
        total = rows[3 * AT + third].to(tl.float32) * taps[6 + third]
        total += rows[3 * AT + 3 + third].to(tl.float32) * taps[3 + third]
        filtered += (total + rows[3 * AT + 6 + third].to(tl.float32) * taps[third],)
    return filtered[0], filtered[1] * filtered[2]


@triton.jit(do_not_specialize=["length", "span"])
def short_filter(
    rows,
    input_taps,
    taps,
    out,
    length,
    span,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
):
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < WIDTH
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, length) + TAPS - 1
    input_taps = _vectors(input_taps + channel, inside, 9, WIDTH, 9)
    taps = _vectors(taps + channel, inside, TAPS, WIDTH, TAPS)
    # What the inputs so far contribute to this output and to each of the next ones.
    sums = (tl.zeros((CHANNELS,), tl.float32),) * TAPS
    for time in range(first, end, STEP):
        at = rows + time * (3 * WIDTH) + channel
        loaded = _vectors(at, inside, 3 * (end + 2 - time), WIDTH, 3 * (STEP + 2))
        for step in tl.static_range(STEP):
            gate, gated = _gates(loaded, input_taps, step)
            moved = ()
            for lag in tl.static_range(TAPS - 1):
                moved += (sums[lag + 1] + gated * taps[lag],)
            moved += (gated * taps[TAPS - 1],)
            sums = moved
            row = time + step - (TAPS - 1)
            wanted = inside & (row >= first) & (time + step < end)
            tl.store(out + row * WIDTH + channel, gate * sums[0], wanted)


@triton.jit(do_not_specialize=["length", "span"])
def long_filter(
    rows,
    input_taps,
    log_poles,
    decays,
    residues,
    skip,
    first_modes,
    span_modes,
    last_modes,
    out,
    length,
    span,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Runs twice. With no `out`, each span finds what it alone leaves in the modes.

    Then each span adds up those of the spans before it, and scans again from there.
    """
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < WIDTH
    index = tl.program_id(1)
    end = tl.minimum((index + 1) * span, length)
    if out is None:
        modes = (tl.zeros((CHANNELS,), tl.float32),) * MODES
    else:
        modes = _vectors(first_modes + channel, inside, MODES, WIDTH, MODES)
        rates = _vectors(log_poles + channel, inside, MODES, WIDTH, MODES)
        fades = [tl.exp(rate * span) for rate in rates]
        for earlier in range(index):
            at = span_modes + earlier * (MODES * WIDTH) + channel
            added = _vectors(at, inside, MODES, WIDTH, MODES)
            moved = ()
            for mode in tl.static_range(MODES):
                moved += (modes[mode] * fades[mode] + added[mode],)
            modes = moved
        residues = _vectors(residues + channel, inside, MODES, WIDTH, MODES)
        skip = tl.load(skip + channel, inside, 0)

    input_taps = _vectors(input_taps + channel, inside, 9, WIDTH, 9)
    decays = _vectors(decays + channel, inside, MODES, WIDTH, MODES)
    for time in range(index * span, end, STEP):
        at = rows + time * (3 * WIDTH) + channel
        loaded = _vectors(at, inside, 3 * (end + 2 - time), WIDTH, 3 * (STEP + 2))
        for step in tl.static_range(STEP):
            if time + step < end:
                gate, gated = _gates(loaded, input_taps, step)
                modes = _scan(modes, decays, gated, MODES)
                if out is not None:
                    filtered = skip * gated
                    for mode in tl.static_range(MODES):
                        filtered += residues[mode] * modes[mode]
                    tl.store(out + (time + step) * WIDTH + channel, gate * filtered, inside)

    left = span_modes if out is None else last_modes
    for mode in tl.static_range(MODES):
        tl.store(left + (index * MODES + mode) * WIDTH + channel, modes[mode], inside)


@triton.jit
def _scan(modes, decays, gated, MODES: tl.constexpr):
    moved = ()
    for mode in tl.static_range(MODES):
        moved += (modes[mode] + (decays[mode] * modes[mode] + gated),)
    return moved


@triton.jit(do_not_specialize=["length", "span"])
def medium_filter(
    rows,
    input_taps,
    taps,
    skip,
    out,
    length,
    span,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TAPS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """A group's channels share their taps, so the filter is a product with a Toeplitz matrix.

    The taps are exact in bfloat16, which has float32's range, and the input goes in as PARTS
    bfloat16 parts of eight bits each.
    """
    TILE: tl.constexpr = 16
    BLOCKS: tl.constexpr = (GROUP + 15) // 16
    REACH: tl.constexpr = TAPS // TILE
    group = tl.program_id(0) // BLOCKS
    member = tl.program_id(0) % BLOCKS * 16 + tl.arange(0, 16)[None, :]
    channel, inside = group * GROUP + member, member < GROUP
    offset = tl.arange(0, TILE)[:, None]
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, length) + TAPS

    bands = ()
    for band in tl.static_range(REACH + 1):
        lag = band * TILE + offset - tl.arange(0, TILE)[None, :]
        bands += (tl.load(taps + group * TAPS + lag, (lag >= 0) & (lag < TAPS), 0).to(tl.bfloat16),)
    input_taps = _vectors(input_taps + channel, inside, 9, WIDTH, 9)
    skip = tl.load(skip + channel, inside, 0)

    # What the inputs so far contribute to each of the next tiles.
    sums = (tl.zeros((TILE, 16), tl.float32),) * REACH
    for start in tl.range(first, end, TILE, num_stages=3):
        time = start + offset
        present = inside & (time < end)
        loaded = _vectors(rows + time * (3 * WIDTH) + channel, present, 9, WIDTH, 9)
        gate, gated = _gates(loaded, input_taps, 0)
        sums_now = sums + (tl.zeros((TILE, 16), tl.float32),)  # noqa: RUF005
        rest = gated
        for _ in tl.static_range(PARTS):
            part = rest.to(tl.bfloat16)
            rest -= part.to(tl.float32)
            moved = ()
            for band in tl.static_range(REACH + 1):
                moved += (tl.dot(bands[band], part, sums_now[band]),)
            sums_now = moved
        sums = sums_now[1:]
        result = gate * (sums_now[0] + skip * gated)
        tl.store(out + (time - TAPS) * WIDTH + channel, result, present & (time >= first + TAPS))
