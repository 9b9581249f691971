"""Defines `observe`, which declares an observed series with its gaps and censored values."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Shaped
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from .._core.gaps import integrates_gaps
from .._data.containers import Data, as_array
from .._data.timeseries.derived import at_steps_of
from .._data.timeseries.members import Member
from .._data.timeseries.record import Facts, TimeSeries, facts_of, unmasked
from .._labelling.reading import read_like_values
from .._util.arrays import broadcasts_to, is_concrete
from .._util.compat import active_handlers
from ..distribution import (
    AutoregressiveDistribution,
    events_of,
    layout_of,
    read_unrounded,
    with_arguments,
)
from ..filters._linear import LinearFilter
from .censoring import Censoring, require_tails
from .continuation import Continuation
from .latent_gaps import Gaps, gaps_of, has_latent_bounds
from .series_sites import SeriesSite, site_outside_a_model
from .single_steps import SingleSteps
from .sites import (
    OBSERVATION,
    ROLE,
    Bound,
    Observation,
    Role,
    SeriesDistribution,
    Site,
    refuse_repeated_series,
    unwrap,
)


def observe(
    name: str,
    d: Distribution,
    y: Data | None,
    *,
    lower: Data | None = None,
    upper: Data | None = None,
    gaps: Literal["auto", "latent"] = "auto",
) -> Shaped[Array, "..."]:
    """Observes a series that may have gaps or censored values, inside a NumPyro model.

    This works like `numpyro.sample(name, d, obs=y)`, but each NaN in `y` is a gap. It also records
    the steps of the series, so that `to_arviz` can give each step a term and a forecast. What
    becomes of a gap depends on `d`:

    | `d` | a gap is |
    |-|-|
    | a filter under its own head, or `AnyOrder` | integrated out |
    | a distribution of independent steps, such as `dist.Poisson(rates)` | left out |
    | any other, with real values | a latent value, which NUTS samples |
    | any other, with counts or classes | a latent value, which `GapGibbs` samples |

    The latent values form the site `<name>_missing`: one vector, in the row-major order of `y`.
    Their only density is that of `d`, so the posterior is exact. Padding is never latent. If the
    support of `d` has arrays as bounds, the site `<name>_filled` also holds the whole series.

    Without posterior draws of the latent values, `Predictive` fills them as `d.impute` does. If the
    parameters make a series' data too unlikely for that, its gaps are NaN, or -1 for integers.

    A distribution of independent steps scores a censored value by the probability of its tail.
    Under an `AutoregressiveDistribution` the true value feeds the later steps, so it is latent,
    like a gap. Forecasts are of the true values, and one-step draws are of the recorded ones.

    Args:
        name: The name of the observed site.
        d: An `AutoregressiveDistribution`, or any NumPyro distribution of independent steps that
            broadcasts to the values. For censoring, a distribution class of your own needs a method
            `log_tails(value)` that returns log P(X <= value) and log P(X > value).
        y: A `TimeSeries`, or an array of shape `(..., *event_shape)`. If the gaps are latent, `y`
            must not be traced, so keep it in NumPy, pandas or xarray and do not subsample it. With
            None, the site is sampled from `d`.
        lower: A bound such as a detection limit. A value at or below it is only known to be at or
            below it. The bound broadcasts against the values, and NaN means no bound. A
            `TimeSeries` of bounds is matched by id and time.
        upper: A bound such as a stock level, in the same forms as `lower`. A value at or above it
            is only known to be at or above it.
        gaps: `"auto"` follows the table above. `"latent"` makes the gaps latent even where `d`
            could integrate them out, so that the rest of the model can read them.

    Returns:
        The values of `y`, with the latent values filled in and NaN at any other gaps. A table has
        its columns in the order of the frame that `tabular` was given, and codes for its classes.

    Examples:
        An AR model has latent gaps, which get a site of their own:

        >>> from numpyro import handlers
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(y):
        ...     d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), len(y))
        ...     return ardist.observe("y", d, y)
        >>> y = np.array([1.0, np.nan, 2.0, np.nan])
        >>> list(handlers.trace(handlers.seed(model, 0)).get_trace(y))
        ['y_missing', 'y']
        >>> handlers.substitute(model, {"y_missing": jnp.array([7.0, 8.0])})(y).tolist()
        [1.0, 7.0, 2.0, 8.0]
    """
    is_autoregressive = isinstance(d, AutoregressiveDistribution)
    if not isinstance(d, Distribution) or (unwrap(d)[0] is not None and not is_autoregressive):
        raise TypeError(
            "`d` must be an AutoregressiveDistribution, or a NumPyro distribution of single "
            f"steps, but got {d!r:.80}."
        )
    if gaps not in ("auto", "latent"):
        raise ValueError(f"`gaps` must be 'auto' or 'latent', but got {gaps!r}.")
    force_latent = gaps == "latent"
    if force_latent and not is_autoregressive:
        raise TypeError(
            "`gaps='latent'` needs an AutoregressiveDistribution, but `d` is a distribution of "
            f"independent steps, {type(d).__name__}. Sample the gaps with `numpyro.sample`."
        )
    if y is None:
        return numpyro.sample(name, d)
    if isinstance(d, AutoregressiveDistribution):
        user_d = d
        d, values = read_unrounded(user_d, "y", y, with_gaps=True, reorders=True)
        if force_latent:
            d = _without_integration(d, user_d)
    else:
        d, values = SingleSteps.of(d, y)
    observation = Observation(values, y if isinstance(y, TimeSeries) else None)
    if any(isinstance(handler, Continuation) for handler in active_handlers()):
        # `Continuation` knows the past, including its gaps, and draws the future.
        return _sample_observed(name, d, values, observation)

    y = as_array("y", values)
    censoring = None
    if lower is not None or upper is not None:
        if isinstance(observation.data, Member):
            _refuse_dated_bounds(lower=lower, upper=upper)
        site = site_outside_a_model(d, y)
        bounds = _read_bound("lower", lower, site), _read_bound("upper", upper, site)
        observation = observation._replace(bounds=bounds)
        censoring = Censoring.of(y, *bounds, site.exists, d.is_discrete)
    if isinstance(d, SingleSteps):
        if censoring is not None:
            require_tails(d.steps)
        return _sample_observed(name, d.replace(censoring=censoring), values, observation)

    facts = None if observation.data is None else facts_of(observation.data)
    _require_covariates_at_gaps(d, facts, force_latent)
    # A `TimeSeries` knows whether it has gaps, even if its values are traced.
    may_have_latent_entries = facts is None or facts.has_gaps or censoring is not None
    prior = gaps_of(d, y, censoring, force_latent) if may_have_latent_entries else None
    if prior is None:
        return _sample_observed(name, d, values, observation)
    filled_values = _sample_and_fill_gaps(name, prior)
    return _sample_observed(name, d, filled_values, observation._replace(is_latent=prior.gaps))


def _without_integration(
    d: AutoregressiveDistribution, user_d: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """Removes from `d` the `observed=` mask that reading the data added to the user's `user_d`."""
    if user_d.observed is not None:
        raise ValueError(
            "`gaps='latent'` cannot fill the values that the distribution's `observed=` leaves "
            "out. Drop that argument, and put NaN at those values."
        )
    return d if d.observed is None else with_arguments(d, observed=None)


def _sample_observed(
    name: str, d: SeriesDistribution, y: Array | np.ndarray, observation: Observation
) -> Array:
    """Declares the observed site, and checks that no handler makes NumPyro count it repeatedly."""
    with handlers.trace() as trace:
        value = numpyro.sample(name, d, obs=y, infer={OBSERVATION: observation})
    refuse_repeated_series(trace)
    return as_array(name, value)


def _refuse_dated_bounds(**bounds: Data | None) -> None:
    """Raises for a `TimeSeries` as a bound, since a series under `PerSeries` has no dates."""
    for name, bound in bounds.items():
        if isinstance(bound, TimeSeries):
            raise TypeError(
                f"`{name}` is a `TimeSeries`, which cannot be matched by date under `PerSeries`. "
                "Make the bound a covariate of the panel, and read it from `data.covariates`."
            )


def _read_bound(name: str, bound: Data | None, site: SeriesSite) -> Bound:
    """Converts the argument `lower` or `upper` to a bound that broadcasts against the values."""
    if bound is None:
        return np.nan
    schedule = site.labels.schedule
    if isinstance(bound, TimeSeries) and schedule is not None:
        bound = at_steps_of(f"`{name}`", unmasked(bound), schedule)
    array = as_array(name, read_like_values(name, bound, site.layout, site.labels))
    time_axis = array.ndim - site.d.event_dim
    if (
        time_axis >= 0
        and schedule
        and array.shape[time_axis] == schedule.steps_as_read != schedule.steps
    ):
        # A backtest has cut the data, but the bound still has their original length.
        numpy: Any = np if is_concrete(array) else jnp
        steps = np.arange(schedule.steps).clip(max=array.shape[time_axis] - 1)
        array = numpy.take(numpy.asarray(array), steps, time_axis)
    if not broadcasts_to(array.shape, site.value.shape):
        raise ValueError(
            f"`{name}` must broadcast against the values, of shape {site.value.shape}, but has "
            f"shape {array.shape}. For one bound per series, use `bound[:, None]`."
        )
    return array


def _require_covariates_at_gaps(
    d: AutoregressiveDistribution, facts: Facts | None, force_latent: bool
) -> None:
    """Raises an error if a gap lacks covariates that the model needs.

    Only a linear filter with fixed matrices can skip a gap without reading its covariates.
    """
    network = events_of(d).adapted_network
    is_fixed_filter = isinstance(network, LinearFilter) and not network.varies
    if not layout_of(d).covariates_have_gaps:
        return
    if is_fixed_filter and not force_latent and integrates_gaps(events_of(d)):
        return
    if facts is not None and facts.missing_covariate:
        problem = facts.missing_covariate
    else:
        problem = "A covariate is missing for a step"
    raise ValueError(
        f"{problem}, which is a gap. This model needs the covariates at the gaps too. Add a row "
        "that holds only the covariates, or use `filters.SARIMA`."
    )


def _sample_and_fill_gaps(name: str, prior: Gaps) -> Array:
    """Samples the site `<name>_missing`, and returns the data with its values in the gaps."""
    with _CountedOnce():
        gap_values = numpyro.sample(f"{name}_missing", prior, infer={ROLE: Role.GAPS})
    if jnp.shape(gap_values) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(gap_values)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled_values = prior.filled(gap_values)
    if has_latent_bounds(prior.series):
        numpyro.deterministic(f"{name}_filled", filled_values)
    return filled_values


class _CountedOnce(Messenger):
    """Undoes the plates and scales round the site of gaps, whose one vector serves all the series.

    Plates and scales would multiply the Jacobian term that NUTS adds for that site. The message of
    that term passes through this handler too.
    """

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        plates = [h.name for h in active_handlers() if isinstance(h, numpyro.plate)]
        msg["infer"] = msg["infer"] | {"block_plates": plates}
        if scales := [h.scale for h in active_handlers() if isinstance(h, handlers.scale)]:
            total_scale = math.prod(scales)
            # NumPyro adds the log density once for each entry of a scale.
            msg["scale"] = 1 / (total_scale * np.size(total_scale))
