"""Each column's scale, and the outputs that give its marginal distribution."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from .._data.schema import Column
from .._util.arrays import default_float
from .._util.columns import CLASS, COMPONENTS, INTEGER, NONNEGATIVE, POSITIVE, REAL, Scale
from .._util.precision import lost_noise, refuse_lost_noise
from .._util.ties import ties

Values = Float[np.ndarray, " rows"]
Bounds = tuple[float, float]
_KINDS = MappingProxyType(
    {"integer": INTEGER, "real": REAL, "positive": POSITIVE, "nonnegative": NONNEGATIVE}
)
_MOST_ROWS, _LEAST_SD = 4000, 1e-3
_LINEAR = 100  # At a width of so many sds, the scale is linear.


def marginal(
    column: Column, cells: Values, bounds: Bounds | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A row of each of the arguments of `Cells`. It does not depend on the order of the cells."""
    x = np.sort(cells[~np.isnan(cells)])
    if column.kind == "class":
        counts = np.bincount(x.astype(int), minlength=len(column.classes)) + 0.5
        scale = Scale(CLASS, high=len(counts) - 1, resolution=1)
        return tuple(map(float, scale)), tuple(np.log(counts / counts.sum()).tolist())
    kind = _KINDS[column.kind]
    _refuse_invalid(column, x)
    low, high = _range(column, x, bounds)
    gate = np.log((np.sum(x == 0) + 0.5) / (np.sum(x > 0) + 0.5)) * (kind == NONNEGATIVE)
    x = x[x > 0] if kind == NONNEGATIVE else x
    resolution = np.diff(np.unique(x)).min(initial=np.ptp(x) or abs(x[0]) or 1)
    resolution = max(0.2 if kind == INTEGER else resolution, _spacing(np.median(np.abs(x))))
    x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_ROWS)).round().astype(int)]
    rounding = np.random.default_rng(0).uniform(-0.5, 0.5, len(x)) * (kind == INTEGER)
    centre, width = (0, np.median(x)) if kind >= POSITIVE else _centre_and_width(x + rounding)
    u = np.log(x / width) if kind >= POSITIVE else np.arcsinh((x + rounding - centre) / width)
    mean, sd = u.mean(), u.std() or 1.0
    # A tenth of the distance from a repeated value within which as many others lie.
    least = max([_LEAST_SD, *(min(gap / 10, 0.3) for _, gap in ties((u - mean) / sd))])
    scale = Scale(kind, low, high, centre, width, mean, sd, resolution, least)
    start = [*_mixture((u - mean) / sd, least, min(1 / sd, 1)).ravel(), 0, 0, gate]
    return tuple(map(float, scale)), tuple(map(float, start))


def _range(column: Column, x: Values, bounds: Bounds | None) -> Bounds:
    """The least and the largest value with any mass. By default no sign is new."""
    low, high = bounds or (-np.inf if x[0] < 0 else 0, np.inf)
    # A bound such as 0.1 holds for a float32 cell that was 0.1.
    rounded = x.astype(np.float32) if column.dtype.lower().startswith("float32") else x
    if (outside := x[(rounded < low) | (rounded > high)]).size:
        raise ValueError(
            f"The column {column.name!r} holds {outside[0]:g}, which is outside its `bounds` "
            f"({low:g}, {high:g}). Correct that cell, make it missing, or widen the bounds."
        )
    if column.kind == "integer":
        return max(np.ceil(low), column.limits[0]), min(np.floor(high), column.limits[1])
    return (low if column.kind == "real" else max(low, 0)), high


def _spacing(size: float) -> float:
    return float(np.spacing(default_float().type(size)))


def _refuse_invalid(column: Column, x: Values) -> None:
    is_wrong = {"integer": x % 1 != 0, "positive": x <= 0, "nonnegative": x < 0}
    if (wrong := x[is_wrong.get(column.kind, np.zeros(len(x), bool))]).size:
        raise ValueError(
            f"The column {column.name!r} holds {wrong[0]:g}, so its kind cannot be "
            f"{column.kind!r}. Correct that cell, or choose another kind."
        )
    if column.kind == "nonnegative" and not x.any():
        raise ValueError(f"The column {column.name!r} holds only 0. Drop it, or make it a class.")
    if default_float() == np.float32 and not 1e-30 < (largest := np.abs(x).max() or 1) < 1e30:
        raise ValueError(
            f"float32 cannot hold the column {column.name!r}, whose values reach {largest:.6g}. "
            "Change their unit, or call `numpyro.enable_x64()` first."
        )
    if column.kind != "integer":
        refuse_lost_noise(f"the column {column.name!r}", lost_noise(x[:, None, None]))
    elif _spacing(level := np.median(np.abs(x))) > 0.2 * (spread := x.std() or 1):
        raise ValueError(
            f"float32 cannot hold the column {column.name!r}, whose integers are near {level:.6g} "
            f"with an sd of {spread:.3g}. Subtract their level, or call `numpyro.enable_x64()` "
            "first."
        )


def _centre_and_width(x: Values) -> tuple[float, float]:
    """Those under which `x` is most nearly normal. A linear scale keeps linear relations so."""
    median, sd = float(np.median(x)), x.std() or abs(x[0]) or 1.0
    spread = np.median(np.abs(x - median)) or sd / 10

    def log_likelihood(centre: float, width: float) -> float:
        log_sd = np.log(np.arcsinh((x - centre) / width).std() or 1)
        return -len(x) * log_sd - np.log(np.hypot(width, x - centre)).sum()

    linear = median, _LINEAR * sd
    options = [(median, spread * 2.0**k) for k in range(4)]
    options += [(x.min(), (median - x.min() + spread) * 2.0**k) for k in range(-6, 2)]
    best = max(options, key=lambda own: log_likelihood(*own))
    return best if log_likelihood(*best) > log_likelihood(*linear) + 5 + len(x) / 50 else linear


def _mixture(z: Values, least: float, spare_sd: float) -> Float[np.ndarray, "3 components"]:
    """The logits, locs and log sds, by EM, with as many components as BIC chooses."""
    fits = {}
    for size in (size for size in (1, 2, 3, 5, COMPONENTS) if size == 1 or 20 * size <= len(z)):
        shares = np.eye(size)[z.argsort().argsort() * size // len(z)]
        for _ in range(60):
            counts = shares.sum(0) + 1e-3
            locs = z @ shares / counts
            squares = (z[:, None] - locs) ** 2
            log_sds = np.log(((shares * squares).sum(0) + 0.01) / counts + least**2) / 2
            terms = np.log(counts / len(z)) - squares * np.exp(-2 * log_sds) / 2 - log_sds
            totals = logsumexp(terms, 1, keepdims=True)
            shares = np.exp(terms - totals)
        fits[totals.sum() - 1.5 * size * np.log(len(z))] = np.log(counts / len(z)), locs, log_sds
    best = np.array(fits[max(fits)])
    spare = COMPONENTS - best.shape[1]
    # The others are there for the conditionals, which may need more.
    others = np.log(0.1 / COMPONENTS), np.linspace(-1, 1, spare), np.log(spare_sd)
    return np.hstack([best, np.broadcast_arrays(*others)])
