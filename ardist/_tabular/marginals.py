"""Fits each column's `Scale`, and the parameters of the column's marginal distribution."""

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
_MAX_ROWS = 4000  # A longer column is thinned to this many of its quantiles.
_MIN_SD = 1e-3  # No component of a standard value is narrower than this.
_LINEAR_WIDTH = 100  # A `Scale` whose width is this many sds is linear in effect.


def fit_marginal(
    column: Column, cells: Values, bounds: Bounds | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the column's row of `Cells.scales` and its row of `Cells.starts`.

    The result does not depend on the order of the cells.
    """
    x = np.sort(cells[~np.isnan(cells)])
    if column.kind == "class":
        counts = np.bincount(x.astype(int), minlength=len(column.classes)) + 0.5
        scale = Scale(CLASS, high=len(counts) - 1, resolution=1)
        return tuple(map(float, scale)), tuple(np.log(counts / counts.sum()).tolist())
    kind = _KINDS[column.kind]
    _refuse_invalid(column, x)
    low, high = _range(column, x, bounds)
    zero_logit = 0.0
    if kind == NONNEGATIVE:
        zero_logit = np.log((np.sum(x == 0) + 0.5) / (np.sum(x > 0) + 0.5))
        x = x[x > 0]
    resolution = max(0.2 if kind == INTEGER else _smallest_gap(x), _spacing(np.median(np.abs(x))))

    x = x[np.linspace(0, len(x) - 1, min(len(x), _MAX_ROWS)).round().astype(int)]
    if kind == INTEGER:  # Each integer is spread over its bin, so that a density can be fitted.
        x = x + np.random.default_rng(0).uniform(-0.5, 0.5, len(x))
    if kind >= POSITIVE:
        centre, width = 0.0, float(np.median(x))
        u = np.log(x / width)
    else:
        centre, width = _centre_and_width(x)
        u = np.arcsinh((x - centre) / width)
    mean = u.mean()
    sd = u.std() or 1.0
    z = (u - mean) / sd

    # A component could collapse onto a repeated value. So its sd must be at least a tenth of the
    # distance from that value within which as many other values lie.
    least_sd = max([_MIN_SD, *(min(distance / 10, 0.3) for _, distance in ties(z))])
    scale = Scale(kind, low, high, centre, width, mean, sd, resolution, least_sd)
    mixture = _fit_mixture(z, least_sd, spare_sd=min(1 / sd, 1))
    start = [*mixture.ravel(), 0, 0, zero_logit]
    return tuple(map(float, scale)), tuple(map(float, start))


def _smallest_gap(x: Values) -> float:
    """Returns the least distance between distinct values. A constant gives its size, or 1 for 0."""
    gaps = np.diff(np.unique(x))
    if gaps.size:
        return gaps.min()
    return abs(x[0]) or 1


def _range(column: Column, x: Values, bounds: Bounds | None) -> Bounds:
    """Returns the least and the largest value that may have any mass.

    By default that range starts at 0, unless the sorted values `x` include a negative one.
    """
    if bounds is None:
        bounds = (-np.inf if x[0] < 0 else 0), np.inf
    low, high = bounds
    # A float32 column is compared in float32, so that a cell of 0.1 meets a bound of 0.1.
    stored_values = x.astype(np.float32) if column.dtype.lower().startswith("float32") else x
    values_outside = x[(stored_values < low) | (stored_values > high)]
    if values_outside.size:
        raise ValueError(
            f"The column {column.name!r} holds {values_outside[0]:g}, which is outside its "
            f"`bounds` ({low:g}, {high:g}). Correct that cell, make it missing, or widen the "
            "bounds."
        )
    if column.kind == "integer":
        return max(np.ceil(low), column.limits[0]), min(np.floor(high), column.limits[1])
    if column.kind == "real":
        return low, high
    return max(low, 0), high


def _spacing(size: float) -> float:
    """Returns the distance between adjacent floats of this `size`, in JAX's precision."""
    return float(np.spacing(default_float().type(size)))


def _refuse_invalid(column: Column, x: Values) -> None:
    """Raises an error if the values `x` do not suit the column's kind, or JAX's precision."""
    is_invalid_by_kind = {"integer": x % 1 != 0, "positive": x <= 0, "nonnegative": x < 0}
    invalid_values = x[is_invalid_by_kind.get(column.kind, np.zeros(len(x), bool))]
    if invalid_values.size:
        raise ValueError(
            f"The column {column.name!r} holds {invalid_values[0]:g}, so its kind cannot be "
            f"{column.kind!r}. Correct that cell, or choose another kind."
        )
    if column.kind == "nonnegative" and not x.any():
        raise ValueError(f"The column {column.name!r} holds only 0. Drop it, or make it a class.")
    largest = np.abs(x).max()
    if default_float() == np.float32 and largest != 0 and not 1e-30 < largest < 1e30:
        raise ValueError(
            f"float32 cannot hold the column {column.name!r}, whose values reach {largest:.6g}. "
            "Change their unit, or call `numpyro.enable_x64()` first."
        )
    if column.kind != "integer":
        refuse_lost_noise(f"the column {column.name!r}", lost_noise(x[:, None, None]))
        return
    level = np.median(np.abs(x))
    sd = x.std() or 1
    if _spacing(level) > 0.2 * sd:
        raise ValueError(
            f"float32 cannot hold the column {column.name!r}, whose integers are near {level:.6g} "
            f"with an sd of {sd:.3g}. Subtract their level, or call `numpyro.enable_x64()` first."
        )


def _centre_and_width(x: Values) -> tuple[float, float]:
    """Returns the centre and the width that make `asinh((x - centre) / width)` most nearly normal.

    A linear scale preserves linear relations between columns, so it is chosen unless another scale
    is clearly better.
    """
    median = float(np.median(x))
    sd = x.std() or abs(x[0]) or 1.0
    median_deviation = np.median(np.abs(x - median)) or sd / 10

    def log_likelihood(centre: float, width: float) -> float:
        log_sd = np.log(np.arcsinh((x - centre) / width).std() or 1)
        return -len(x) * log_sd - np.log(np.hypot(width, x - centre)).sum()

    linear = median, _LINEAR_WIDTH * sd
    # A centre at the median suits two heavy tails, and one at the minimum suits a right skew.
    candidates = [(median, median_deviation * 2.0**k) for k in range(4)]
    candidates += [(x.min(), (median - x.min() + median_deviation) * 2.0**k) for k in range(-6, 2)]
    best = max(candidates, key=lambda candidate: log_likelihood(*candidate))
    is_clearly_better = log_likelihood(*best) > log_likelihood(*linear) + 5 + len(x) / 50
    return best if is_clearly_better else linear


def _fit_mixture(z: Values, least_sd: float, spare_sd: float) -> Float[np.ndarray, "3 components"]:
    """Returns the logits, locs and log sds of a normal mixture that is fitted to `z` by EM.

    BIC chooses the number of components. Spare ones, with small weights and the sd `spare_sd`, make
    that up to `COMPONENTS`, since a conditional may need more components than the marginal does.
    """
    fits_by_score = {}
    for size in (1, 2, 3, 5, COMPONENTS):
        if size > 1 and len(z) < 20 * size:
            continue
        # At first each component is responsible for an equal run of the sorted values.
        ranks = z.argsort().argsort()
        responsibilities = np.eye(size)[ranks * size // len(z)]
        for _ in range(60):
            counts = responsibilities.sum(0) + 1e-3
            logits = np.log(counts / len(z))
            locs = z @ responsibilities / counts
            squares = (z[:, None] - locs) ** 2
            variances = ((responsibilities * squares).sum(0) + 0.01) / counts + least_sd**2
            log_sds = np.log(variances) / 2
            log_joints = logits - squares * np.exp(-2 * log_sds) / 2 - log_sds
            log_likelihoods = logsumexp(log_joints, 1, keepdims=True)
            responsibilities = np.exp(log_joints - log_likelihoods)
        score = log_likelihoods.sum() - 1.5 * size * np.log(len(z))  # -BIC / 2, up to a constant
        fits_by_score[score] = logits, locs, log_sds
    best_fit = np.array(fits_by_score[max(fits_by_score)])
    num_spares = COMPONENTS - best_fit.shape[1]
    spares = np.log(0.1 / COMPONENTS), np.linspace(-1, 1, num_spares), np.log(spare_sd)
    return np.hstack([best_fit, np.broadcast_arrays(*spares)])
