"""The plot of a filter's hidden components, such as its trend, its season or its regime."""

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
from ._axes import Times, as_time, shorten_date_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray, Dataset, DataTree


class _Curves(NamedTuple):
    """What one panel shows.

    Attributes:
        means: The mean of each entry of a component, or the probability of each regime.
        band: The lower and upper limits of the central 90%, or None for regimes.
        is_vector: Whether the component is a vector, whose entries need a legend.
        time: The labels of the last rows, or None to number all the rows.
    """

    means: Float[np.ndarray, "rows curves"]
    band: Float[np.ndarray, "2 rows curves"] | None
    is_vector: bool
    time: Times | None


def components(
    parts: Mapping[str, Distribution] | DataTree | Dataset,
    *,
    time: Times | TimeSeries | None = None,
    axes: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """Plots each hidden component of a filter, such as its trend or its season, in a panel.

    A continuous component is shown by its mean and its central 90%. The regime of a switching model
    is shown by its stacked probabilities.

    Args:
        parts: The smoothed components of one series, in one of three forms. The first is the result
            of `d.smooth(x)`. The second is that result under `jax.vmap` over posterior draws, whose
            spread is then added to the band. The third is the result of `to_arviz(smooth=True)`,
            or for a panel, one series selected from its `posterior`.
        time: Labels for the horizontal axis, or a `TimeSeries` that has them. They replace the
            data's times. If they label only the steps, as `data.time` does, the prefix is left out.
        axes: One Matplotlib axes for each component. By default a new figure is made.

    Returns:
        The axes, one for each component.

    Examples:
        >>> from ardist import filters
        >>> data = ardist.TimeSeries(np.array([1.0, 3, 2, 5, 4, 6]), condition_on=1)
        >>> f = filters.Structural(1.0, level=filters.Trend(0.5))
        >>> parts = ardist.AutoregressiveDistribution(f, data=data).smooth(data)
        >>> [ax.get_ylabel() for ax in ardist.plots.components(parts)]
        ['level']
    """
    import matplotlib.pyplot as plt

    panels = _curves_of(parts)
    if axes is None:
        size = 9, 0.6 + 1.9 * len(panels)
        _, new_axes = plt.subplots(len(panels), sharex=True, figsize=size, layout="constrained")
        axes = list(np.ravel(new_axes))
    if len(axes) != len(panels):
        raise ValueError(f"`axes` must have one for each of {list(panels)}, but has {len(axes)}.")
    labels = time.time if isinstance(time, TimeSeries) else time
    for ax, (name, curves) in zip(axes, panels.items()):
        ax.set(ylabel=name)
        _draw(ax, curves if labels is None else curves._replace(time=labels))
        shorten_date_labels(ax)
    return axes


def _curves_of(parts: object) -> dict[str, _Curves]:
    """Returns each component's curves by its name, from a fit or from the result of `smooth`."""
    posterior: Any = getattr(parts, "posterior", parts)
    if any(is_instance(posterior, "xarray", kind) for kind in ("Dataset", "DataTree")):
        arrays = {
            name: array for name, array in posterior.data_vars.items() if "component" in array.attrs
        }
        if not arrays:
            raise ValueError("This fit has no components. Convert it with `smooth=True`.")
        return {name: _of_draws(name, array) for name, array in arrays.items()}
    if not isinstance(parts, Mapping) or not all(
        isinstance(part, Distribution) for part in parts.values()
    ):
        raise TypeError(
            f"`parts` must be what `d.smooth(x)` or `to_arviz(smooth=True)` returned, but got "
            f"{parts!r:.80}."
        )
    timeline = getattr(parts, "timeline", None)
    time = None if timeline is None else timeline.dates
    return {name: _of_distribution(name, part, time) for name, part in parts.items()}


def _of_draws(name: str, array: DataArray) -> _Curves:
    """Summarises the posterior draws of one component."""
    draws = ResultAxes.of(array).pooled()
    steps_dim = array.attrs["steps"]
    if f"{name}_{steps_dim}" in draws.dims:  # A dim that clashed has the site's name in front.
        steps_dim = f"{name}_{steps_dim}"
    if draws.dims[1] != steps_dim:
        raise ValueError(
            f"'{name}' has the dims {array.dims}. Select one series, as with "
            "`fit.posterior.sel(shop=name)`."
        )
    values = draws.to_numpy().reshape(*draws.shape[:2], -1)
    time = draws[steps_dim].values
    if "regimes" in array.attrs:
        regimes = np.arange(int(np.nanmax(values)) + 1)
        return _Curves((values == regimes).mean(0), band=None, is_vector=False, time=time)
    band = np.quantile(values, [0.05, 0.95], 0)
    return _Curves(values.mean(0), band, is_vector=draws.ndim > 2, time=time)


def _of_distribution(name: str, component: Distribution, time: Times | None) -> _Curves:
    """Summarises one component's distribution, pooled over any draws that `vmap` has stacked."""
    if len(component.batch_shape) != 1:
        raise ValueError(
            f"'{name}' must have batch shape (rows,), but has {component.batch_shape}. Smooth "
            "one series."
        )
    # The arrays are read directly, because `batch_shape` does not show the axes that `vmap` adds.
    if isinstance(component, CategoricalLogits):
        probs = np.asarray(jax.nn.softmax(component.logits))
        mean_probs = probs.reshape(-1, *probs.shape[-2:]).mean(0)
        return _Curves(mean_probs, band=None, is_vector=False, time=time)
    is_vector = bool(component.event_shape)
    variance = (component.scale_tril**2).sum(-1) if is_vector else component.scale**2
    shape = -1, *component.batch_shape, math.prod(component.event_shape)  # draws, rows, entries
    means = np.reshape(component.loc, shape)
    variances = np.reshape(variance, shape)
    mean = np.asarray(means.mean(0))
    half_width = ndtri(0.95) * np.sqrt(variances.mean(0) + means.var(0))
    return _Curves(mean, np.stack([mean - half_width, mean + half_width]), is_vector, time)


def _draw(ax: Axes, curves: _Curves) -> None:
    num_rows, num_curves = curves.means.shape
    # If there are fewer labels than rows, the first rows are the prefix, and are left out.
    num_shown = num_rows if curves.time is None else min(len(curves.time), num_rows)
    time = as_time(curves.time, num_shown)
    rows = slice(num_rows - num_shown, None)
    if curves.band is None:
        ax.stackplot(time, curves.means[rows].T, labels=map(str, range(num_curves)), alpha=0.7)
        ax.set(ylim=(0, 1))
        ax.legend(ncols=num_curves, loc="upper right")
        return
    for i in range(num_curves):
        label = str(i) if curves.is_vector else "mean"
        ax.plot(time, curves.means[rows, i], color=f"C{i}", linewidth=1, label=label)
        ax.fill_between(time, *curves.band[:, rows, i], color=f"C{i}", alpha=0.25, linewidth=0)
    if curves.is_vector:
        ax.legend(ncols=num_curves, frameon=False)
