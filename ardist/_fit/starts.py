"""Starting values of the statistical networks and heads, in the units of the data.

A likelihood may have several maxima, so each model class has `COUNT` sets of starting values,
some of which may be equal. The argument `which` is the index of a set.
"""

from collections.abc import Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from .. import filters, heads, networks
from .._util.weights import modules_of
from ..heads._multivariate import Elliptical

COUNT, _FIRST_STEPS = 3, 12
Values = dict[str, Any]


class Moments(NamedTuple):
    """The moments of each series, on the model's scale. A scalar step has one entry."""

    level: Float[np.ndarray, "*batch entries"]
    sd: Float[np.ndarray, "*batch entries"]
    change: Float[np.ndarray, "*batch entries"]  # the sd of the differences
    first: Float[np.ndarray, "*batch entries"]  # the mean of the first few values

    @classmethod
    def of(cls, values: Float[np.ndarray, "*batch steps entries"]) -> "Moments":
        known = np.ma.masked_invalid(values)
        sds = (x.std(-2).filled(0) for x in (known, np.ma.diff(known, axis=-2)))
        level, (sd, change) = known.mean(-2).filled(0), sds
        sd = np.where(sd > 0, sd, np.where(level == 0, 1, np.abs(level)))
        first = np.ma.filled(known[..., :_FIRST_STEPS, :].mean(-2), level)
        return cls(level, sd, np.where(change > 0, change, sd), first)


def starting_values(parts: dict[str, PyTree], moments: Moments, which: int) -> Iterator[tuple]:
    """Yields each parameter's name and starting value. Values have the data's batch axes."""
    nested: dict[str, Moments] = {}  # the moments of each regime or DCC margin, by name prefix
    for name, module in modules_of(parts):
        enclosing = [m for prefix, m in nested.items() if name.startswith(prefix)]
        stats = enclosing[-1] if enclosing else moments
        yield from ((f"{name}.{k}", value) for k, value in _guess(module, stats, which).items())
        if getattr(module, "covariate_coef", None) is not None:
            yield f"{name}.covariate_coef", 0.0
        if isinstance(module, filters.Switching):
            for i, side in enumerate(np.linspace(-1, 1, len(module.regimes))):
                level = stats.level + side * stats.sd * (which > 0)
                spread = 2 ** (side * (which < 2))
                sd, change = spread * stats.sd, spread * stats.change
                nested[f"{name}.regimes[{i}]"] = Moments(level, sd, change, stats.first)
        if isinstance(module, networks.DCC):
            for i in range(len(module.margins)):
                nested[f"{name}.margins[{i}]"] = Moments(*(x[..., i, None] for x in stats))


def _first_lag(coefficients: jax.Array, value: float) -> np.ndarray:
    return value * (np.arange(coefficients.shape[-1]) == 0)


def _arma_start(ar: jax.Array, ma: jax.Array, which: int) -> tuple[np.ndarray, np.ndarray]:
    """Starts at zero, or where an AR and an MA root nearly cancel, as at many local maxima."""
    sign = (0, 1, -1)[which] * bool(ar.shape[-1] and ma.shape[-1])
    return _first_lag(ar, 0.9 * sign), _first_lag(ma, -0.8 * sign)


@singledispatch
def _guess(module: object, moments: Moments, which: int) -> Values:
    return {}


@_guess.register
def _(_: heads.Gaussian | heads.StudentT, moments: Moments, which: int) -> Values:
    return {"scale": moments.sd[..., 0], "df": 8.0}


@_guess.register
def _(head: Elliptical, moments: Moments, which: int) -> Values:
    return {"scale_tril": moments.sd[..., None] * np.eye(head.size), "df": 8.0}


@_guess.register
def _(_: networks.AR, moments: Moments, which: int) -> Values:
    return {"coef": 0.0, "intercept": moments.level[..., 0]}


@_guess.register
def _(_: networks.VAR, moments: Moments, which: int) -> Values:
    return {"coef": 0.0, "intercept": moments.level}


@_guess.register
def _(_: networks.StationaryAR, moments: Moments, which: int) -> Values:
    return {"pacf": 0.0, "scale": moments.sd[..., 0], "mean": moments.level[..., 0]}


@_guess.register
def _(network: networks.ARMA, moments: Moments, which: int) -> Values:
    ar, ma = _arma_start(network.ar, network.ma, which)
    return {"ar": ar, "ma": ma, "intercept": moments.level[..., 0] * (1 - ar.sum())}


@_guess.register
def _(network: networks.GARCH, moments: Moments, which: int) -> Values:
    (alpha, beta), variance = ((0.05, 0.9), (0.15, 0.7), (0.3, 0.2))[which], moments.sd[..., 0] ** 2
    return {
        "omega": variance * (1 - alpha - beta * bool(network.beta.size)),
        "alpha": alpha / max(network.alpha.shape[-1], 1),
        "beta": beta / max(network.beta.shape[-1], 1),
        "gamma": 0.01,
        "mean": moments.level[..., 0],
        "initial_variance": variance,
    }


@_guess.register
def _(network: networks.EGARCH, moments: Moments, which: int) -> Values:
    beta, variance = _first_lag(network.beta, (0.95, 0.7, 0.2)[which]), moments.sd[..., 0] ** 2
    return {
        "omega": np.log(variance) * (1 - beta.sum()),
        "alpha": _first_lag(network.alpha, 0.1),
        "beta": beta,
        "gamma": 0.0,
        "mean": moments.level[..., 0],
        "initial_variance": variance,
    }


@_guess.register
def _(network: networks.DCC, moments: Moments, which: int) -> Values:
    a, b = ((0.02, 0.95), (0.05, 0.8), (0.1, 0.3))[which]
    return {"a": a, "b": b, "correlation": np.eye(len(network.margins))}


@_guess.register
def _(network: networks.ETS, moments: Moments, which: int) -> Values:
    alpha, size = (0.3, 0.8, 0.05)[which], np.hypot(moments.level, moments.sd)
    return {
        "alpha": alpha,
        "beta": alpha / 10,
        "gamma": (1 - alpha) / 10,
        "damping": 0.95,
        "level": moments.first[..., 0],
        "trend": 0.0,
        "season": float(network.seasonality == "mul"),
        "scale": (moments.change / (size if network.error == "mul" else 1))[..., 0],
    }


@_guess.register
def _(f: filters.SARIMA, moments: Moments, which: int) -> Values:
    (ar, ma), is_differenced = _arma_start(f.ar, f.ma, which), f.d + f.seasonal_d > 0
    seasonal_ar, seasonal_ma = _arma_start(f.seasonal_ar, f.seasonal_ma, which)
    return {
        "scale": (moments.change if is_differenced else moments.sd)[..., 0],
        "mean": moments.level[..., 0] * (not is_differenced),
        "ar": ar,
        "ma": ma,
        "seasonal_ar": seasonal_ar,
        "seasonal_ma": seasonal_ma,
    }


@_guess.register
def _(_: filters.Trend, moments: Moments, which: int) -> Values:
    level, slope = ((0.5, 0.05), (1, 0.002), (0.02, 0.2))[which]
    change = moments.change[..., 0]
    return {"level": level * change, "slope": slope * change, "damping": 0.9}


@_guess.register
def _(_: filters.Seasonal, moments: Moments, which: int) -> Values:
    return {"scale": (0.1, 0.01, 0.1)[which] * moments.change[..., 0]}


@_guess.register
def _(_: filters.Structural, moments: Moments, which: int) -> Values:
    return {"noise": (0.5, 0.1, 0.5)[which] * moments.change.mean(-1)}


@_guess.register
def _(f: filters.StateSpace, moments: Moments, which: int) -> Values:
    """Nothing is known of the states, so each covariance is only rescaled."""
    variance, values = (moments.change**2).mean(-1), {"intercept": moments.level}
    for name, share in {"state_cov": (0.5, 1, 0.05), "observation_cov": (0.5, 0.05, 1)}.items():
        if (cov := getattr(f, name)) is not None and not callable(cov):
            pattern = np.asarray(cov) / np.max(np.asarray(cov)) if np.any(np.asarray(cov)) else 1.0
            values[name] = share[which] * variance[(..., *[None] * min(np.ndim(cov), 2))] * pattern
    return values
