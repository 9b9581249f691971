"""Forecasts from rolling origins, and their scores."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from numpyro.infer import MCMC, SVI
from tqdm.auto import tqdm

from .._arviz.coordinates import Axes, require_one_time_axis
from .._arviz.groups import Options
from .._core.tokens import after_stop
from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import GAPS
from .._posterior.invalid_draws import refuse_failures
from .._util.arrays import as_count
from ..distribution import AutoregressiveDistribution, events_of, layout_of
from .leaks import refuse_leaks
from .paths import Forecaster
from .refits import Refits
from .views import cheapest_cut

if TYPE_CHECKING:
    from xarray import Dataset


def backtest(
    key: PRNGKeyArray,
    mcmc: MCMC | SVI,
    *,
    start: Any = None,
    min_observations: int | None = None,
    horizon: int = 1,
    stride: int = 1,
    refit_every: int = 1,
    window: int | None = None,
    site: str | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> "Dataset":
    """Forecasts from a rolling origin, each from a posterior that saw only the steps before it.

    Every observed series is cut at the origin, by date if it has dates. The model gets
    `data.before(origin)` for each `TimeSeries` among its arguments, so it may take a scale or a
    prior from that. Covariates are taken as known ahead. If the series comes from any other
    argument, or a variable that the model closes over, a dependence on its later values is refused.

    Args:
        key: Seeds the refits, which use the settings of `mcmc`. They are compiled once, unless the
            model needs a `TimeSeries`' values in NumPy.
        mcmc: An `MCMC` that has run on all the data, or an `SVI`.
        start: The first time that is forecast.
        min_observations: In place of `start`: how many steps the first fit sees, gaps too, not
            counting the prefix. In a panel with late starts, it counts the times of `data.time`.
        horizon: How many steps each forecast covers.
        stride: The steps from one origin to the next.
        refit_every: Refits at every so many origins. In between, the draws stay and the data grow.
            A latent gap among the new rows brings a refit forward, and latent series need each.
        window: A refit sees only so many of the latest steps of each `TimeSeries`.
        site: The series to forecast, if the model observes several.
        progress: Shows a progress bar.
        **kwargs: For an `SVI`: those of `to_arviz`, and `num_steps` for each refit.

    Returns:
        `observed`, `crps` and `pit` over `origin` (the steps seen) and `lead` (from 1), and then
        over any series and variables. `draws` has `draw` in front. The scores are NaN where no
        value was observed. If the data have times, `time` labels what each forecast is for.
        `history` has the data, of which each origin saw `rows_seen`.
    """
    import xarray as xr

    horizon, refit_every = as_count("horizon", horizon), as_count("refit_every", refit_every)
    if (start is None) == (min_observations is None):
        raise TypeError("Pass either `start`, the first time to forecast, or `min_observations`.")
    refits = Refits(
        key, mcmc, site, None if window is None else as_count("window", window), **kwargs
    )
    first = (
        as_count("min_observations", min_observations)
        if start is None
        else refits.origins.at(start)
    )
    require_one_time_axis("`backtest`", refits.d)
    count = refits.origins.count
    origins = list(range(first, count - horizon + 1, as_count("stride", stride)))
    if not origins:
        raise ValueError(
            f"A first origin after {first} steps and `horizon` {horizon} need {first + horizon} "
            f"steps, but '{refits.name}' has {count}."
        )
    refuse_leaks(refits, origins, horizon)
    refits.shows = cheapest_cut(refits, origins)
    forecast = Forecaster(refits, horizon)
    if refit_every > 1:
        forecast.require_no_latent_steps()
    draw_key, tie_key = jax.random.split(jax.random.fold_in(key, count))
    axes = Axes.of(refits.trace[refits.name], Options())
    values, found = _observed(refits, axes), []
    lacks_covariates = np.broadcast_to(_lacks_covariates(refits.d), values.shape)
    refit, refitted = first, {}
    for i, origin in enumerate(tqdm(origins, desc="backtest", unit="origin", disable=not progress)):
        if i % refit_every == 0 or forecast.needs_a_refit(origin, refit):
            refit, refitted = origin, refits.given_steps_before(origin)
        drawn, failed = forecast(origin, refit, refitted, jax.random.fold_in(draw_key, origin))
        targets = _Targets.of(refits, axes, origin, horizon)
        what = f"forecast from step {origin}"
        paths = refuse_failures(what, refits.name, drawn, failed, counts=targets.exist)
        paths = np.where(targets.is_running, np.concatenate(paths.astype(float)), np.nan)
        found.append(
            (
                np.where(targets.select(lacks_covariates) > 0, np.nan, paths),
                targets.select(values),
                targets.steps,
            )
        )
    refits.report()

    paths, observed, steps = map(np.stack, zip(*found))
    time_axis = len(axes.batch)
    draws = np.moveaxis(paths, [1, 2 + time_axis], [0, 2])
    observed = np.moveaxis(observed, 1 + time_axis, 1)
    ties = np.random.default_rng(np.asarray(jax.random.key_data(tie_key))).random(observed.shape)
    others = {dim: labels for dim, labels in axes.labels.items() if dim != axes.time}
    dims = ["origin", "lead", *others]
    coords: dict[str, Any] = {"origin": origins, "lead": np.arange(1, horizon + 1), **others}
    if (timeline := axes.timeline) is not None:
        coords["time"] = _times(
            timeline, axes, np.array(origins)[:, None] + np.arange(horizon), steps
        )
    scores = {
        "observed": observed,
        "crps": crps(draws, observed),
        "pit": pit(draws, observed, ties),
    }
    arrays = {name: (dims, values) for name, values in scores.items()}
    arrays["history"] = ["row", *others], np.moveaxis(_with_prefix(refits.d, values), time_axis, 0)
    coords["rows_seen"] = ("origin", *axes.batch), layout_of(refits.d).prefix_size + steps[..., 0]
    return xr.Dataset({"draws": (["draw", *dims], draws), **arrays}, coords)


def _with_prefix(d: AutoregressiveDistribution, values: np.ndarray) -> np.ndarray:
    if d.prefix is None:
        return values
    axis, size = -d.event_dim, layout_of(d).prefix_size
    prefix = np.broadcast_to(d.prefix, (*values.shape[:axis], size, *d.step_shape))
    if d.prefix_lengths is not None:  # Its rows do not all lead up to the first step.
        is_whole = np.asarray(d.prefix_lengths)[(..., *[None] * d.event_dim)] == size
        prefix = np.where(is_whole, prefix, np.nan)
    return np.concatenate([prefix, values], axis)


class _Targets(NamedTuple):
    """The steps that one origin's forecasts are for. The flags broadcast against the forecasts."""

    steps: Int[np.ndarray, "*batch horizon"]
    is_running: np.ndarray  # whether the series had begun by the origin, and had not ended before
    exist: np.ndarray

    @classmethod
    def of(cls, refits: Refits, axes: Axes, origin: int, horizon: int) -> "_Targets":
        first_to_see = refits.first_to_see[refits.name]
        step_axes = (..., *[None] * len(axes.d.step_shape))
        shape = *(len(axes.labels[dim]) for dim in axes.batch), horizon
        steps = np.broadcast_to(
            refits.cutoffs(origin)[refits.name][..., None] + np.arange(horizon), shape
        )
        last = np.where(axes.in_series, first_to_see, 0).max(-1)
        is_running = ((first_to_see[..., 0] <= origin + 1) & (last >= origin))[..., None]
        exist = is_running & axes.mask[..., None] & (steps < axes.in_series.sum(-1, keepdims=True))
        return cls(steps, is_running[step_axes], exist[step_axes])

    def select(self, values: np.ndarray) -> np.ndarray:
        axis = self.steps.ndim - 1
        steps = np.minimum(self.steps, values.shape[axis] - 1).reshape(self.exist.shape)
        return np.where(self.exist, np.take_along_axis(values, steps, axis), np.nan)


def _times(timeline: Timeline, axes: Axes, places: np.ndarray, steps: np.ndarray) -> tuple:
    """The time that each forecast is for. Without a calendar, that may differ by series."""
    if timeline.is_shared or timeline.calendar is not None:
        return ("origin", "lead"), np.asarray(for_results(timeline.time))[places]
    dates = np.take_along_axis(
        timeline.dates[None], np.minimum(steps, timeline.index.shape[-1] - 1), -1
    )
    return ("origin", "lead", *axes.batch), np.moveaxis(dates, -1, 1)


def _observed(refits: Refits, axes: Axes) -> np.ndarray:
    """The data, with NaN at the gaps and where the true value is censored."""
    site = refits.trace[refits.name]
    exists = np.asarray(events_of(refits.d).exists) & ~site["infer"].get(GAPS, np.False_)
    exists = exists & ~after_stop(site["value"], layout_of(refits.d))
    if isinstance(refits.d, Stepwise) and refits.d.censoring is not None:
        exists = exists & (np.asarray(refits.d.censoring.side) == 0)
    values = np.where(exists, np.asarray(site["value"], float), np.nan)
    return np.broadcast_to(values, [len(labels) for labels in axes.labels.values()])


def _lacks_covariates(d: AutoregressiveDistribution) -> np.ndarray:
    """The gaps whose covariates are missing too, and which therefore have no forecast."""
    if not layout_of(d).covariates_have_gaps:
        return np.zeros((), bool)
    rows = np.asarray(d.covariates)[..., layout_of(d).prefix_size :, :]
    return np.isnan(rows).any(-1)[(..., *[None] * len(d.step_shape))]


def crps(draws: Float[np.ndarray, "draws ..."], observed: np.ndarray) -> np.ndarray:
    """`E|X - y| - E|X - X'| / 2` over the draws. The second term comes from their order."""
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / count**2
    errors = np.sort(draws - observed, 0)
    return np.abs(errors).mean(0) - np.tensordot(weights, errors, 1)


def pit(
    draws: Float[np.ndarray, "draws ..."], observed: np.ndarray, ties: np.ndarray
) -> np.ndarray:
    """The value's rank among the draws, with ties broken at random. It should be uniform."""
    rank = (draws < observed).sum(0) + ties * (1 + (draws == observed).sum(0))
    return np.where(np.isnan(draws - observed).any(0), np.nan, rank / (len(draws) + 1))
