"""Plots of forecasts, of their scores, and of a filter's hidden components."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpyro.distributions import CategoricalLogits, Distribution
from scipy.special import ndtri

from .._data.containers import Data, as_array
from .._data.frames import axis_labels, is_instance, show
from .._data.times import for_results
from .._data.timeseries.record import TimeSeries, schedule_of
from ._axes import as_time, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import Dataset

_OF_DRAWS = "chain", "draw", "sample"  # ArviZ's names for the dims that count draws


def forecast(observed: Data, draws: Data, *, time: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The data, then the forecast's median with its central 50% and 90%.

    Args:
        observed: A `TimeSeries`, or `(steps,)` values. A NaN leaves a gap.
        draws: `(draws, horizon)` paths that follow them, or one series of `to_arviz`'s
            `predictions`, whose id picks that series from a panel. If `observed` has times, so
            does the axis.
        time: `(steps + horizon,)` labels of the horizontal axis, such as dates.
        ax: Where to draw.
    """
    own_time = None
    if is_instance(draws, "xarray", "DataArray") and set(_OF_DRAWS) & set(draws.dims):  # type: ignore[union-attr]
        observed, draws, own_time = _from_arviz(observed, draws)
    elif isinstance(observed, TimeSeries) and (
        future := schedule_of(observed).future(np.shape(draws)[-1])
    ):
        own_time = (
            np.r_[schedule_of(observed).timeline.dates, future.dates] if future.is_shared else None
        )
    time = own_time if time is None else time
    observed, draws = np.asarray(as_array("observed", observed)), as_array("draws", draws)
    if observed.ndim != 1 or draws.ndim != 2:
        raise ValueError(
            f"`observed` must have shape (steps,) and `draws` (draws, horizon), but they have "
            f"{observed.shape} and {draws.shape}. Pick one series, as with `draws.sel(shop=name)`."
        )
    total = len(observed) + draws.shape[1]
    time = as_time(time, total)
    ax, (past, future) = new_axes(ax), np.split(time, [len(observed)])
    ax.plot(past, observed, color="black", linewidth=1, label="observed")
    is_point = len(future) == 1  # which a line or a filled band would not show
    ax.plot(future, np.median(draws, 0), "o" if is_point else "-", color="C0", label="median")
    for mass, alpha in ((0.5, 0.45), (0.9, 0.25)):
        band = np.quantile(draws, [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        shade, width = (ax.vlines, 8) if is_point else (ax.fill_between, 0)
        shade(future, *band, color="C0", alpha=alpha, linewidth=width, label=f"{mass:.0%}")
    ax.margins(y=0.15)  # room for the legend
    ax.legend(ncols=4, frameon=False)
    return ax


def _from_arviz(observed: Any, draws: Any) -> tuple[Any, np.ndarray, Any]:
    """One series' values, the draws of all chains, and the times of both if both have them."""
    others = [dim for dim in draws.dims if dim not in _OF_DRAWS]
    flat = draws.transpose(..., *others).to_numpy().reshape(-1, *(draws.sizes[d] for d in others))
    if len(others) != 1:
        return observed, flat, None
    if isinstance(observed, TimeSeries):
        observed, past = _one_series(observed, draws)
    elif len(axes := axis_labels(observed)) == 1 and axes[0] is not None:
        past = as_time(axes[0], len(axes[0]))
    else:
        return observed, flat, None
    future = draws["time" if "time" in draws.coords else others[0]]
    return observed, flat, None if future.name == "lead" else np.r_[past, future.to_numpy()]


def _one_series(data: TimeSeries, draws: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values and the times of the series whose id `draws` was selected by."""
    if data.ids is None:
        return data.values, schedule_of(data).timeline.dates
    ids = for_results(data.ids)
    selected = [own.item() for own in draws.coords.values() if not own.ndim and own.item() in ids]
    if len(selected) != 1:
        raise ValueError(f"Select one series of `draws` by its id, from {show(ids)}, with `sel`.")
    dates = np.broadcast_to(schedule_of(data).timeline.dates, data.time_index.shape)
    i = ids.get_loc(selected[0])
    return data.values[i, : data.lengths[i]], dates[i, : data.lengths[i]]


def components(
    parts: Mapping[str, Distribution], *, time: Any = None, axes: "Sequence[Axes] | None" = None
) -> "Sequence[Axes]":
    """A panel for each component of a filter: its mean and central 90%, or its probabilities.

    Args:
        parts: What `d.smooth(x)` returned for one series. Under `jax.vmap` over posterior draws,
            its first axis holds those, and their spread is added to the band.
        time: `(n + steps,)` labels of the horizontal axis, such as dates.
        axes: One for each component.
    """
    import matplotlib.pyplot as plt

    if not isinstance(parts, Mapping) or not all(
        isinstance(p, Distribution) for p in parts.values()
    ):
        raise TypeError(f"`parts` must be what `d.smooth(x)` returned, but got {parts!r:.80}.")
    if axes is None:
        size = 9, 0.6 + 1.9 * len(parts)
        axes = list(
            np.ravel(plt.subplots(len(parts), sharex=True, figsize=size, layout="constrained")[1])
        )
    if len(axes) != len(parts):
        raise ValueError(f"`axes` must have one for each of {list(parts)}, but has {len(axes)}.")
    for ax, (name, component) in zip(axes, parts.items()):
        if len(component.batch_shape) != 1:
            raise ValueError(
                f"'{name}' must have batch shape (rows,), but has {component.batch_shape}. Smooth "
                "one series."
            )
        ax.set(ylabel=name)
        _draw_component(ax, as_time(time, component.batch_shape[0]), component)
    return axes


def _draw_component(ax: "Axes", time: np.ndarray, component: Distribution) -> None:
    # The arrays are read directly, because the shapes do not show what `vmap` has stacked.
    if isinstance(component, CategoricalLogits):
        probabilities = np.asarray(jax.nn.softmax(component.logits))
        probabilities = probabilities.reshape(-1, *probabilities.shape[-2:]).mean(0)
        ax.stackplot(
            time, probabilities.T, labels=map(str, range(probabilities.shape[1])), alpha=0.7
        )
        ax.set(ylim=(0, 1))
        ax.legend(ncols=probabilities.shape[1], loc="upper right")
        return
    variance = (component.scale_tril**2).sum(-1) if component.event_shape else component.scale**2
    shape = -1, len(time), math.prod(component.event_shape)
    means, variances = np.reshape(component.loc, shape), np.reshape(variance, shape)
    widths = ndtri(0.95) * np.sqrt(variances.mean(0) + means.var(0))
    for i, (mean, width) in enumerate(zip(means.mean(0).T, widths.T)):
        ax.plot(
            time,
            mean,
            color=f"C{i}",
            linewidth=1,
            label=str(i) if component.event_shape else "mean",
        )
        ax.fill_between(time, mean - width, mean + width, color=f"C{i}", alpha=0.25, linewidth=0)
    if component.event_shape:
        ax.legend(ncols=shape[2], frameon=False)


def backtest(results: "Dataset | Mapping[str, Dataset]", *, axes: Any = None) -> Any:
    """By lead, the mean CRPS, and how often the central 50% and 90% held the value.

    Args:
        results: What `ardist.backtest` returned, or a dict of those by the models' names.
        axes: Two axes to draw in.
    """
    named: Any = {"": results} if is_instance(results, "xarray", "Dataset") else results
    if not isinstance(named, Mapping) or not all(
        is_instance(r, "xarray", "Dataset") for r in named.values()
    ):
        raise TypeError(f"`results` must come from `ardist.backtest`, but got {results!r:.80}.")
    errors, coverage = axes = new_axes(axes, 2)
    for i, (name, result) in enumerate(named.items()):
        others = [dim for dim in result["crps"].dims if dim != "lead"]
        errors.plot(result["lead"], result["crps"].mean(others), "o-", color=f"C{i}", label=name)
        for mass in (0.5, 0.9):
            is_inside = (abs(result["pit"] - 0.5) < mass / 2).where(result["pit"].notnull())
            coverage.plot(result["lead"], is_inside.mean(others), "o-", color=f"C{i}")
    for mass in (0.5, 0.9):
        coverage.axhline(mass, color="grey", linestyle="--", linewidth=1)
    errors.set(xlabel="lead", ylabel="mean CRPS", ylim=(0, 1.1 * errors.get_ylim()[1]))
    coverage.set(xlabel="lead", ylabel="coverage of 50% and 90%", ylim=(0, 1.05))
    if any(named):
        errors.legend(frameon=False)
    return axes
