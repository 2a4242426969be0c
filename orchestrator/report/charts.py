"""The geometry of plots. The templates turn it into SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.analysis.metrics import Floats

WIDTH, HEIGHT = 360, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 342, 12, 252
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Axis:
    title: str
    ends: tuple[float, float]
    ticks: dict[float, str]
    log: bool = False

    def share(self, values: ArrayLike) -> Floats:
        """0 at the axis's start and 1 at its end."""
        placed: Floats = np.asarray(values, float)
        low, high = self.ends
        if self.log:
            placed, low, high = np.log(placed), math.log(low), math.log(high)
        return (placed - low) / (high - low)


def linear(title: str, values: ArrayLike, margin: float = 0.04, money: bool = False) -> Axis:
    """With round ticks. Small and large ones put their power of ten in the title."""
    least, most = float(np.min(values)), float(np.max(values))
    spread = most - least > max(1e-9 * abs(most), 1e-30)
    pad = margin * (most - least) if spread else max(abs(most) / 2, 1e-6)
    low, high = least - pad if least or not spread else 0, most + pad
    exponent = math.floor(math.log10((high - low) / 6))
    step = next(s for size in (1, 2, 5, 10) if (high - low) / (s := size * 10.0**exponent) < 6.01)
    places = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ticks, unit = [place * step for place in places], 1.0
    if not (0.01 if money else 0.1) <= step < 1000:
        unit = 10.0**exponent
        title += f" (\N{MULTIPLICATION SIGN}10{str(exponent).translate(_SUPERSCRIPT)})"
    form = ("${:.2f}" if step < unit else "${:.0f}") if money else "{:g}"
    labels = {tick: form.format(tick / unit).replace("-", "\N{MINUS SIGN}") for tick in ticks}
    return Axis(title, (low, high), labels)


def lengths(title: str, bases: Sequence[int]) -> Axis:
    """Logarithmic, with ticks at those of the lengths that have room for one."""
    axis = Axis(title, (min(bases) / 1.2, max(bases) * 1.2), {}, log=True)
    for length in sorted(bases):
        if not axis.ticks or axis.share(length) - axis.share(max(axis.ticks)) > 0.12:
            axis.ticks[length] = f"{length:,}" if length < 1000 else f"{length / 1000:,.0f}k"
    return axis


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    series: int
    shape: str  # solid, hollow or cross
    label: str
    title: str


@dataclass
class Plot:
    description: str  # for those who cannot see it
    x: Axis
    y: Axis
    paths: list[tuple[str, int, str]] = field(default_factory=list)  # kind, series, path data
    marks: list[Mark] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)  # by series

    def across(self, values: ArrayLike) -> Floats:
        return np.round(LEFT + self.x.share(values) * (RIGHT - LEFT), 1)

    def down(self, values: ArrayLike) -> Floats:
        return np.round(BOTTOM - self.y.share(values) * (BOTTOM - TOP), 1)

    def line(self, xs: ArrayLike, ys: ArrayLike, series: int = 0, kind: str = "line") -> None:
        points = np.round(np.column_stack([self.across(xs), self.down(ys)]) * 2) / 2
        moved = np.append(True, np.diff(points, axis=0).any(axis=1))
        data = "L".join(f"{x:g} {y:g}" for x, y in points[moved].tolist())
        self.paths.append((kind, series, f"M{data}"))

    def dots(self, xs: ArrayLike, ys: ArrayLike, series: int = 0) -> None:
        """One dot for each pixel that has any, as a stroke of no length with round ends."""
        pixels = np.unique(np.round(self.across(xs)) + 1j * np.round(self.down(ys)))
        data = "".join(f"M{each.real:g} {each.imag:g}h0" for each in pixels.tolist())
        self.paths.append(("dots", series, data))

    def mark(
        self, x: float, y: float, title: str, series: int = 0, shape: str = "solid", label: str = ""
    ) -> None:
        self.marks.append(
            Mark(float(self.across(x)), float(self.down(y)), series, shape, label, title)
        )
