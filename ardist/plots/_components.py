"""Plots of a filter's hidden components."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from numpyro.distributions import CategoricalLogits, Distribution
from scipy.special import ndtri

from .._data.frames import is_instance
from .._data.result_axes import ResultAxes
from .._data.timeseries.record import TimeSeries
from ._axes import as_time

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Curves(NamedTuple):
    """Means with the limits of their bands, or else the probabilities of regimes."""

    means: Float[np.ndarray, "rows curves"]
    band: Float[np.ndarray, "2 rows curves"] | None
    is_vector: bool
    time: Any


def components(
    parts: Mapping[str, Distribution] | Any,
    *,
    time: Any = None,
    axes: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """A panel for each component of a filter: its mean and central 90%, or its probabilities.

    Args:
        parts: What `d.smooth(x)` returned for one series. Under `jax.vmap` over posterior draws,
            its first axis holds those, and their spread is added to the band. Or what
            `to_arviz(smooth=True)` returned, or one series of its `posterior`.
        time: Labels of the horizontal axis, in place of the data's own times. If they are for the
            steps alone, as `data.time` is, the prefix is left out.
        axes: One for each component.
    """
    import matplotlib.pyplot as plt

    curves = _curves_of(parts)
    if axes is None:
        size = 9, 0.6 + 1.9 * len(curves)
        axes = list(
            np.ravel(plt.subplots(len(curves), sharex=True, figsize=size, layout="constrained")[1])
        )
    if len(axes) != len(curves):
        raise ValueError(f"`axes` must have one for each of {list(curves)}, but has {len(axes)}.")
    time = time.time if isinstance(time, TimeSeries) else time
    for ax, (name, own) in zip(axes, curves.items()):
        ax.set(ylabel=name)
        _draw(ax, own if time is None else own._replace(time=time))
    return axes


def _curves_of(parts: Any) -> dict[str, _Curves]:
    posterior = getattr(parts, "posterior", parts)
    if any(is_instance(posterior, "xarray", kind) for kind in ("Dataset", "DataTree")):
        arrays = {k: x for k, x in posterior.data_vars.items() if "component" in x.attrs}
        if not arrays:
            raise ValueError("This fit has no components. Convert it with `smooth=True`.")
        return {name: _of_draws(name, array) for name, array in arrays.items()}
    if not isinstance(parts, Mapping) or not all(
        isinstance(p, Distribution) for p in parts.values()
    ):
        raise TypeError(
            f"`parts` must be what `d.smooth(x)` or `to_arviz(smooth=True)` returned, but got "
            f"{parts!r:.80}."
        )
    timeline = getattr(parts, "timeline", None)
    time = None if timeline is None else timeline.dates
    return {name: _of_distribution(name, part, time) for name, part in parts.items()}


def _of_draws(name: str, array: Any) -> _Curves:
    draws, dim = ResultAxes.of(array).pooled(), array.attrs["steps"]
    dim = f"{name}_{dim}" if f"{name}_{dim}" in draws.dims else dim
    if draws.dims[1] != dim:
        raise ValueError(
            f"'{name}' has the dims {array.dims}. Select one series, as with "
            "`fit.posterior.sel(shop=name)`."
        )
    values, time = draws.to_numpy().reshape(*draws.shape[:2], -1), draws[dim].values
    if "regimes" in array.attrs:
        shares = (values == np.arange(int(np.nanmax(values)) + 1)).mean(0)
        return _Curves(shares, None, False, time)
    return _Curves(values.mean(0), np.quantile(values, [0.05, 0.95], 0), draws.ndim > 2, time)


def _of_distribution(name: str, component: Distribution, time: Any) -> _Curves:
    if len(component.batch_shape) != 1:
        raise ValueError(
            f"'{name}' must have batch shape (rows,), but has {component.batch_shape}. Smooth "
            "one series."
        )
    # The arrays are read directly, because the shapes do not show what `vmap` has stacked.
    if isinstance(component, CategoricalLogits):
        probabilities = np.asarray(jax.nn.softmax(component.logits))
        return _Curves(
            probabilities.reshape(-1, *probabilities.shape[-2:]).mean(0), None, False, time
        )
    variance = (component.scale_tril**2).sum(-1) if component.event_shape else component.scale**2
    shape = -1, *component.batch_shape, math.prod(component.event_shape)
    means, variances = np.reshape(component.loc, shape), np.reshape(variance, shape)
    mean, width = np.asarray(means.mean(0)), ndtri(0.95) * np.sqrt(variances.mean(0) + means.var(0))
    return _Curves(mean, np.stack([mean - width, mean + width]), bool(component.event_shape), time)


def _draw(ax: Axes, curves: _Curves) -> None:
    rows, count = curves.means.shape
    time = as_time(curves.time, rows if curves.time is None else min(len(curves.time), rows))
    last = slice(rows - len(time), None)
    if curves.band is None:
        ax.stackplot(time, curves.means[last].T, labels=map(str, range(count)), alpha=0.7)
        ax.set(ylim=(0, 1))
        ax.legend(ncols=count, loc="upper right")
        return
    for i in range(count):
        label = str(i) if curves.is_vector else "mean"
        ax.plot(time, curves.means[last, i], color=f"C{i}", linewidth=1, label=label)
        ax.fill_between(time, *curves.band[:, last, i], color=f"C{i}", alpha=0.25, linewidth=0)
    if curves.is_vector:
        ax.legend(ncols=count, frameon=False)
