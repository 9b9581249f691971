"""The plot of a backtest's errors and coverage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._data.frames import is_instance
from ._axes import row_of_panels, shorten_date_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray, Dataset

_INTERVAL_MASSES = 0.5, 0.9


def backtest(
    results: Dataset | Mapping[str, Dataset], *, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """Plots the error and the coverage of one or more backtests.

    The left panel shows the mean CRPS at each lead, where lower is better. The right panel shows
    how often the central 50% and 90% intervals held the value. A calibrated model follows the
    dashed lines there.

    If the horizon is 1, both are shown over time instead: the CRPS at each origin, and the coverage
    up to that origin.

    Args:
        results: The result of `ardist.backtest`, or a dict of such results by the models' names.
        axes: Two Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes of the CRPS and of the coverage.

    Examples:
        >>> from numpyro.infer import MCMC, NUTS
        >>> def model(y):
        ...     mean = numpyro.sample("mean", dist.Normal())
        ...     network, head = ardist.networks.AR([0.5], mean), ardist.heads.Gaussian(1.0)
        ...     ardist.observe("y", ardist.AutoregressiveDistribution(network, head, data=y), y)
        >>> y = ardist.TimeSeries(np.random.default_rng(0).normal(size=20), condition_on=1)
        >>> mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), y)
        >>> result = ardist.backtest(
        ...     jax.random.key(1), mcmc, min_observations=15, horizon=2, progress=False
        ... )
        >>> [(ax.get_xlabel(), ax.get_ylabel()) for ax in ardist.plots.backtest(result)]
        [('lead', 'mean CRPS'), ('lead', 'coverage of 50% and 90%')]
    """
    by_name: Any = {"": results} if is_instance(results, "xarray", "Dataset") else results
    if not isinstance(by_name, Mapping) or not all(
        is_instance(result, "xarray", "Dataset") for result in by_name.values()
    ):
        raise TypeError(f"`results` must come from `ardist.backtest`, but got {results!r:.80}.")
    axes = row_of_panels(axes, 2)
    crps_ax, coverage_ax = axes
    if any(result.sizes["lead"] > 1 for result in by_name.values()):
        dim, style, coverage_label = "lead", "o-", "coverage of 50% and 90%"
    else:
        dim, style, coverage_label = "origin", "-", "coverage of 50% and 90% so far"

    xlabel = dim
    for i, (name, result) in enumerate(by_name.items()):
        x = result[dim]
        if dim == "origin" and "time" in result.coords and result["time"].ndim == 2:
            xlabel = "time"
            x = result["time"].isel(lead=0)
        mean_crps = result["crps"].mean([other for other in result["crps"].dims if other != dim])
        crps_ax.plot(x, mean_crps, style, color=f"C{i}", label=name)
        for mass in _INTERVAL_MASSES:
            coverage_ax.plot(x, _coverage(result["pit"], mass, dim), style, color=f"C{i}")

    for mass in _INTERVAL_MASSES:
        coverage_ax.axhline(mass, color="grey", linestyle="--", linewidth=1)
    axis_of_masses = coverage_ax.secondary_yaxis("right")
    axis_of_masses.set_yticks(
        _INTERVAL_MASSES, [f"{mass:.0%} interval" for mass in _INTERVAL_MASSES]
    )
    crps_ax.set(xlabel=xlabel, ylabel="mean CRPS", ylim=(0, 1.1 * crps_ax.get_ylim()[1]))
    coverage_ax.set(xlabel=xlabel, ylabel=coverage_label, ylim=(0, 1.05))
    for ax in axes:
        shorten_date_labels(ax)
    if any(by_name):  # A single result has an empty name, and needs no legend.
        crps_ax.legend(frameon=False)
    return axes


def _coverage(pit: DataArray, mass: float, dim: str) -> DataArray:
    """Returns the share of values within the central `mass`, by lead or up to each origin."""
    other_dims = [other for other in pit.dims if other != dim]
    num_covered = (abs(pit - 0.5) < mass / 2).sum(other_dims)
    num_scored = pit.notnull().sum(other_dims)
    if dim == "lead":
        return num_covered / num_scored
    return num_covered.cumsum(dim) / num_scored.cumsum(dim)
