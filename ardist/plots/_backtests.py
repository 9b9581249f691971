"""Plots of the scores of backtests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._data.frames import is_instance
from ._axes import new_axes

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_MASSES = 0.5, 0.9


def backtest(results: Dataset | Mapping[str, Dataset], *, axes: Any = None) -> Any:
    """By lead, the mean CRPS, and how often the central 50% and 90% held the value.

    With a horizon of 1 they are shown over time: the CRPS at each origin, and the coverage so far.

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
    dim = "lead" if any(result.sizes["lead"] > 1 for result in named.values()) else "origin"
    label, style = dim, "o-" if dim == "lead" else "-"
    for i, (name, result) in enumerate(named.items()):
        others, places = [own for own in result["crps"].dims if own != dim], result[dim]
        if dim == "origin" and "time" in result.coords and result["time"].ndim == 2:
            label, places = "time", result["time"].isel(lead=0)
        errors.plot(places, result["crps"].mean(others), style, color=f"C{i}", label=name)
        for mass in _MASSES:
            coverage.plot(places, _coverage(result["pit"], mass, dim), style, color=f"C{i}")
    for mass in _MASSES:
        coverage.axhline(mass, color="grey", linestyle="--", linewidth=1)
    errors.set(xlabel=label, ylabel="mean CRPS", ylim=(0, 1.1 * errors.get_ylim()[1]))
    title = "coverage of 50% and 90%" + " so far" * (dim == "origin")
    coverage.set(xlabel=label, ylabel=title, ylim=(0, 1.05))
    for ax in axes if label == "time" else ():
        ax.tick_params("x", rotation=30)
    if any(named):
        errors.legend(frameon=False)
    return axes


def _coverage(pit: DataArray, mass: float, dim: str) -> DataArray:
    others = [own for own in pit.dims if own != dim]
    inside, scored = (abs(pit - 0.5) < mass / 2).sum(others), pit.notnull().sum(others)
    return inside / scored if dim == "lead" else inside.cumsum(dim) / scored.cumsum(dim)
