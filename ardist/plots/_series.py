"""Pictures of forecasts, of their scores, and of a filter's hidden parts."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpyro.distributions import CategoricalLogits, Distribution
from scipy.special import ndtri

from .._base.containers import Data, as_array, is_instance
from ._axes import as_time, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import Dataset

_OF_DRAWS = "chain", "draw", "sample"  # ArviZ's names for the dims that count draws


def forecast(observed: Data, draws: Data, *, time: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The data, then the forecast's median with its central 50% and 90%.

    Args:
        observed: `(steps,)` values. A NaN leaves a gap, so cut any padding off first.
        draws: `(draws, horizon)` paths that follow them, or one series of `to_arviz`'s
            `predictions`. Then, if `observed` is a Series or a DataArray, the axis is their time.
        time: `(steps + horizon,)` labels of the horizontal axis, such as dates.
        ax: Where to draw.
    """
    if is_instance(draws, "xarray", "DataArray") and set(_OF_DRAWS) & set(
        getattr(draws, "dims", ())
    ):
        draws, own_time = _from_arviz(observed, draws)
        time = own_time if time is None else time
    observed, draws = np.asarray(as_array("observed", observed)), as_array("draws", draws)
    if observed.ndim != 1 or draws.ndim != 2:
        raise ValueError(
            f"`observed` must have shape (steps,) and `draws` (draws, horizon), but they have "
            f"{observed.shape} and {draws.shape}. Pick one series."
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


def _from_arviz(observed: Any, draws: Any) -> tuple[np.ndarray, Any]:
    """The draws of all chains, and the times of both arguments if both have them."""
    others = [dim for dim in draws.dims if dim not in _OF_DRAWS]
    flat = draws.transpose(..., *others).to_numpy().reshape(-1, *(draws.sizes[d] for d in others))
    if is_instance(observed, "xarray", "DataArray") and observed.ndim == 1:
        observed = observed.to_series()
    if len(others) != 1 or not is_instance(observed, "pandas", "Series"):
        return flat, None
    future = draws["time" if "time" in draws.coords else others[0]].to_index()
    return flat, np.concatenate([as_time(index, len(index)) for index in (observed.index, future)])


def components(
    parts: Mapping[str, Distribution], *, time: Any = None, axes: "Sequence[Axes] | None" = None
) -> "Sequence[Axes]":
    """A panel for each hidden part of a filter: its mean and central 90%, or its chances.

    Args:
        parts: What `d.smooth(x)` returned for one series. Under `jax.vmap` over posterior draws,
            its first axis holds those, and their spread is added to the band.
        time: `(n + steps,)` labels of the horizontal axis, such as dates.
        axes: One for each part.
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
    for ax, (name, part) in zip(axes, parts.items()):
        if len(part.batch_shape) != 1:
            raise ValueError(
                f"'{name}' must have batch shape (rows,), but has {part.batch_shape}. Smooth "
                "one series."
            )
        ax.set(ylabel=name)
        _draw_part(ax, as_time(time, part.batch_shape[0]), part)
    return axes


def _draw_part(ax: "Axes", time: np.ndarray, part: Distribution) -> None:
    # The arrays are read directly, because the shapes do not show what `vmap` has stacked.
    if isinstance(part, CategoricalLogits):
        chances = np.asarray(jax.nn.softmax(part.logits))
        chances = chances.reshape(-1, *chances.shape[-2:]).mean(0)
        ax.stackplot(time, chances.T, labels=map(str, range(chances.shape[1])), alpha=0.7)
        ax.set(ylim=(0, 1))
        ax.legend(ncols=chances.shape[1], loc="upper right")
        return
    variance = (part.scale_tril**2).sum(-1) if part.event_shape else part.scale**2
    shape = -1, len(time), math.prod(part.event_shape)
    means, variances = np.reshape(part.loc, shape), np.reshape(variance, shape)
    widths = ndtri(0.95) * np.sqrt(variances.mean(0) + means.var(0))
    for i, (mean, width) in enumerate(zip(means.mean(0).T, widths.T)):
        ax.plot(
            time, mean, color=f"C{i}", linewidth=1, label=str(i) if part.event_shape else "mean"
        )
        ax.fill_between(time, mean - width, mean + width, color=f"C{i}", alpha=0.25, linewidth=0)
    if part.event_shape:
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
