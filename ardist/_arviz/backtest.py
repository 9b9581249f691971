"""Forecasts from rolling origins, and their scores."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from .._base.arrays import as_count
from .._base.compiling import light_jit
from .._numpyro.sites import GAPS, TIMES, Trace, observed_series, unwrap
from .axes import Axes, require_one_time_axis
from .groups import Options
from .leaks import refuse_leaks
from .refits import Refits, up_to

if TYPE_CHECKING:
    from xarray import Dataset


def backtest(
    key: PRNGKeyArray,
    mcmc: MCMC,
    *,
    min_observations: int,
    horizon: int = 1,
    stride: int = 1,
    site: str | None = None,
    progress: bool = True,
) -> "Dataset":
    """Forecasts from a rolling origin, each from a posterior that saw only the steps before it.

    Every observed series of the model is cut at the origin. Covariates are taken as known ahead. If
    the data are an argument of the model, a scale, prior, prefix or covariate that depends on the
    later values is refused. Data that the model closes over cannot be tested, and it warns.

    Args:
        key: Seeds the refits, which use the settings of `mcmc` and are compiled once.
        mcmc: An `MCMC` that has run on all the data.
        min_observations: How many steps the first fit sees, gaps too, not counting the prefix.
        horizon: How many steps each forecast covers.
        stride: The steps from one origin to the next.
        site: The series to forecast, if the model observes several.
        progress: Shows a progress bar.

    Returns:
        `observed`, `crps` and `pit` over `origin` (the steps seen) and `lead` (from 1), and then
        over any series and variables. `draws` has `draw` in front. The scores are NaN where no
        value was observed. If the data had an index, `time` labels what each forecast is for.
    """
    import xarray as xr

    first, horizon = as_count("min_observations", min_observations), as_count("horizon", horizon)
    refits = Refits(key, mcmc, site, cuts_all=True)
    require_one_time_axis("`backtest`", refits.d)
    origins = np.arange(first, refits.steps - horizon + 1, as_count("stride", stride))
    if not origins.size:
        raise ValueError(
            f"`min_observations` {first} and `horizon` {horizon} need {first + horizon} steps, but "
            f"'{refits.name}' has {refits.steps}."
        )
    refuse_leaks(refits, {int(origins[0]), int(origins[-1])}, horizon)

    @light_jit
    def forecast(draws: dict[str, Array], origin: Array, key: PRNGKeyArray) -> Array:
        def at_draw(trace: Trace, key: PRNGKeyArray) -> Array:
            d, rows = observed_series(trace)[refits.name], None
            if d.covariates is not None:
                start = d.covariates.shape[-2] - refits.steps + origin
                rows = jax.lax.dynamic_slice_in_dim(d.covariates, start, horizon, -2)
            future = up_to(d, origin).forecast(
                trace[refits.name]["value"], horizon, covariates=rows
            )
            return future.sample(key)

        return refits.map(at_draw, draws, key)

    draw_key, tie_key = jax.random.split(jax.random.fold_in(key, refits.steps))
    found = []
    for origin in tqdm(origins.tolist(), desc="backtest", unit="origin", disable=not progress):
        paths = forecast(
            refits.given_steps_before(origin), origin, jax.random.fold_in(draw_key, origin)
        )
        found.append(np.concatenate(np.asarray(paths, float)))
    refits.report()

    axes = Axes.of(refits.trace[refits.name], Options(), with_own_times=True)
    others = {dim: labels for dim, labels in axes.labels.items() if dim != axes.time}
    targets, time_axis = origins[:, None] + np.arange(horizon), len(axes.batch)
    draws = np.moveaxis(np.stack(found, 1), 2 + time_axis, 2)
    observed, in_series = _observed(refits, [len(labels) for labels in axes.labels.values()])
    observed = np.moveaxis(observed, time_axis, 0)[targets]
    # A series that ended before the origin would be continued from its own end.
    draws[:, ~np.moveaxis(in_series, time_axis, 0)[origins - 1][:, None].repeat(horizon, 1)] = (
        np.nan
    )
    ties = np.random.default_rng(np.asarray(jax.random.key_data(tie_key))).random(observed.shape)
    dims = ["origin", "lead", *others]
    coords: dict[str, Any] = {"origin": origins, "lead": np.arange(1, horizon + 1), **others}
    if TIMES in refits.trace[refits.name]["infer"]:
        coords["time"] = ("origin", "lead"), np.asarray(axes.labels[axes.time])[targets]
    scores = {
        "observed": observed,
        "crps": crps(draws, observed),
        "pit": pit(draws, observed, ties),
    }
    arrays = {name: (dims, values) for name, values in scores.items()}
    return xr.Dataset({"draws": (["draw", *dims], draws), **arrays}, coords)


def _observed(refits: Refits, shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The data, with NaN where there is none, and which entries come before their series' end."""
    site, d = refits.trace[refits.name], refits.d
    step_axes = (..., *[None] * len(d.step_shape))
    lengths = np.asarray(refits.steps if d.lengths is None else d.lengths)
    in_series = np.broadcast_to((np.arange(refits.steps) < lengths[..., None])[step_axes], shape)
    exists = in_series & np.asarray(unwrap(site["fn"])[1])[..., None][step_axes]
    exists = exists & ~site["infer"].get(GAPS, np.False_)
    exists = exists if d.observed is None else exists & np.asarray(d.observed)
    return np.where(exists, np.asarray(site["value"], float), np.nan), in_series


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
