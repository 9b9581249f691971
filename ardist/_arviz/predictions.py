"""Forecasts and hidden parts at each posterior draw, with their times."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._base.containers import dates_of_rows
from .._numpyro.forecasts import forecast
from .._numpyro.replay import Posterior
from .._numpyro.sites import Trace, observed_series
from ..heads._adapter import as_head
from ..networks._adapter import as_network
from .axes import Axes, require_one_time_axis
from .groups import label
from .times import extended

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray


def forecasts(
    key: PRNGKeyArray, posterior: Posterior, axes: dict[str, Axes], horizon: int, covariates: Any
) -> dict[str, "DataArray"]:
    posterior = replace(posterior, model=forecast(posterior.model, horizon, covariates=covariates))
    times = {}
    for name, own in axes.items():
        require_one_time_axis("`horizon`", own.d)
        times[name] = extended(own.labels[own.time], horizon, own.time)
        if own.d.covariates is not None and not _is_ragged(own):
            rows = covariates.get(name) if isinstance(covariates, dict) else covariates
            _require_the_same_times(rows, times[name][-horizon:])
    if covariates is not None or any(own.d.order is not None for own in axes.values()):
        posterior.first_trace()  # whose numbers are concrete, so that bad ones raise
    draws = posterior.map(lambda at, _: {n: at[f"{n}_forecast"]["value"] for n in axes}, key)
    return {label(n): _dated(np.asarray(draws[n]), axes[n], times[n], horizon) for n in axes}


def _is_ragged(axes: Axes) -> bool:
    return axes.d.lengths is not None and bool(np.any(axes.d.lengths != axes.d.event_shape[0]))


def _require_the_same_times(covariates: Any, future: "Index") -> None:
    """Rows that are dated must be those of the forecast."""
    import pandas as pd

    if (own := dates_of_rows(covariates)) is None or len(own) != len(future):
        return
    if not isinstance(future, pd.DatetimeIndex | pd.PeriodIndex):
        return
    if isinstance(own, pd.PeriodIndex) != isinstance(future, pd.PeriodIndex):
        periods, dates = (own, future) if isinstance(own, pd.PeriodIndex) else (future, own)
        are_same = periods == dates.tz_localize(None).to_period(periods.freq)
    else:
        are_same = own == future
    if not are_same.all():
        raise ValueError(
            f"The rows of `covariates` are for {own[0]} to {own[-1]}, but the forecast is for "
            f"{future[0]} to {future[-1]}. Select those rows."
        )


def _dated(draws: np.ndarray, axes: Axes, times: "Index", horizon: int) -> "DataArray":
    if not _is_ragged(axes):
        return axes.of_draws(draws, axes.labels | {axes.time: times[-horizon:]})
    # Each series goes on from its own end, so each has times of its own.
    leads = np.arange(1, horizon + 1)
    labels = {
        ("lead" if k == axes.time else k): leads if k == axes.time else v
        for k, v in axes.labels.items()
    }
    ends = np.broadcast_to(axes.d.lengths, draws.shape[2 : 2 + len(axes.batch)])
    own = np.asarray(times)[ends[..., None] + leads - 1]
    return axes.of_draws(draws, labels).assign_coords({axes.time: ([*axes.batch, "lead"], own)})


def hidden_parts(
    key: PRNGKeyArray, posterior: Posterior, axes: dict[str, Axes]
) -> dict[str, "DataArray"]:
    """A draw of each part at each step, from its marginal given all the data."""
    names = [
        n
        for n, own in axes.items()
        if as_network(own.d.network).is_exact_under(as_head(own.d.head))
    ]
    if not names:
        raise ValueError(
            f"`smooth=True` needs one of `ardist.filters` under its own head, but "
            f"{list(axes)} has none."
        )

    def at_draw(trace: Trace, key: PRNGKeyArray) -> dict[tuple[str, str], Array]:
        series = observed_series(trace)
        parts = {
            (n, k): part for n in names for k, part in series[n].smooth(trace[n]["value"]).items()
        }
        keys = jax.random.split(key, len(parts))
        return {name: part.sample(key) for (name, part), key in zip(parts.items(), keys)}

    found = {}
    for (name, part), draws in jax.device_get(posterior.map(at_draw, key)).items():
        own, title = axes[name], f"{label(name)}_{part}"
        require_one_time_axis("`smooth=True`", own.d)
        labels: dict[str, Any] = {dim: own.labels[dim] for dim in (*own.batch, own.time)}
        if draws.ndim > 2 + len(labels):
            labels[f"{title}_dim"] = np.arange(draws.shape[-1])
        steps = range(-len(labels[own.time]), 0)  # The prefix has no labels.
        found[title] = own.of_draws(draws.take(steps, 2 + len(own.batch)), labels)
    return found
