"""The site of an observed series, with its gaps and its censored values."""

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
    """Like `numpyro.sample(name, d, obs=y)`, but each NaN in `y` is a gap.

    A filter under its own head integrates the gaps out, and so do `AnyOrder` and a distribution of
    single steps. Otherwise they become the latent site `name + "_missing"`: one vector, in the
    row-major order of `y`. Their only density is that of `d`, so the posterior is exact. Padding is
    never latent.

    Args:
        name: The name of the observed site.
        d: An `AutoregressiveDistribution`; if its head is discrete, latent gaps need the kernel
            `GapGibbs`. Or any NumPyro distribution of single steps that broadcasts to the values.
        y: A `TimeSeries`, or `(..., *event_shape)`; for latent gaps, not traced. None samples `d`.
        lower: A value at or below this is only known to be so. It broadcasts against the values,
            and NaN is no bound. Under an autoregressive `d` the true value is latent, like a gap.
        upper: The same, for values at or above it.
        gaps: `"latent"` makes them latent even where `d` could integrate them out, so that the rest
            of the model can read them.

    Returns:
        The values of `y`, with any latent ones filled, and NaN at the other gaps. A table's columns
        are in the order of the frame that `tabular` was given, with codes for its classes.
    """
    if not isinstance(d, Distribution) or (
        unwrap(d)[0] is not None and not isinstance(d, AutoregressiveDistribution)
    ):
        raise TypeError(
            "`d` must be an AutoregressiveDistribution, or a NumPyro distribution of single "
            f"steps, but got {d!r:.80}."
        )
    if gaps not in ("auto", "latent"):
        raise ValueError(f"`gaps` must be 'auto' or 'latent', but got {gaps!r}.")
    if (are_latent := gaps == "latent") and not isinstance(d, AutoregressiveDistribution):
        raise TypeError(
            "`gaps='latent'` needs an AutoregressiveDistribution, but `d` is a distribution of "
            f"single steps, {type(d).__name__}. Sample the missing values with `numpyro.sample`."
        )
    if y is None:
        return numpyro.sample(name, d)
    if isinstance(d, AutoregressiveDistribution):
        given, (d, values) = d, read_unrounded(d, "y", y, with_gaps=True, reorders=True)
        d = _without_integration(d, given) if are_latent else d
    else:
        d, values = SingleSteps.of(d, y)
    observation = Observation(values, y if isinstance(y, TimeSeries) else None)
    if any(isinstance(handler, Continuation) for handler in active_handlers()):
        # That handler knows the past, gaps and all, and draws the future.
        return _observed(name, d, values, observation)

    y, censoring = as_array("y", values), None
    if lower is not None or upper is not None:
        site = site_outside_a_model(d, y)
        bounds = _as_bound("lower", lower, site), _as_bound("upper", upper, site)
        observation = observation._replace(bounds=bounds)
        censoring = Censoring.of(y, *bounds, site.exists, d.is_discrete)
    if isinstance(d, SingleSteps):
        if censoring is not None:
            require_tails(d.steps)
        return _observed(name, d.replace(censoring=censoring), values, observation)

    facts = None if observation.data is None else facts_of(observation.data)
    _require_covariates_at_gaps(d, facts, are_latent)
    # A `TimeSeries` knows whether it has gaps, even if its values are traced.
    may_be_latent = facts is None or facts.has_gaps or censoring is not None
    if may_be_latent and (prior := gaps_of(d, y, censoring, are_latent)) is not None:
        return _observed(name, d, _filled(name, prior), observation._replace(is_latent=prior.gaps))
    return _observed(name, d, values, observation)


def _without_integration(
    read: AutoregressiveDistribution, given: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """The distribution that has `read` its data, before their gaps were marked as not observed."""
    if given.observed is not None:
        raise ValueError(
            "`gaps='latent'` cannot fill the values that the distribution's `observed=` leaves "
            "out. Drop that argument, and put NaN at those values."
        )
    return read if read.observed is None else with_arguments(read, observed=None)


def _observed(name: str, d: SeriesDistribution, y: Any, observation: Observation) -> Array:
    with handlers.trace() as trace:
        value = numpyro.sample(name, d, obs=y, infer={OBSERVATION: observation})
    refuse_repeated_series(trace)
    return as_array(name, value)


def _as_bound(name: str, bound: Data | None, site: SeriesSite) -> Any:
    """An array that broadcasts against the values, with NaN where there is no bound."""
    if bound is None:
        return np.nan
    schedule, shape = site.labels.schedule, site.value.shape
    if isinstance(bound, TimeSeries) and schedule is not None:
        bound = at_steps_of(f"`{name}`", unmasked(bound), schedule)
    array = as_array(name, read_like_values(name, bound, site.layout, site.labels))
    axis = array.ndim - site.d.event_dim
    if axis >= 0 and schedule and array.shape[axis] == schedule.steps_as_read != schedule.steps:
        # A backtest has cut the data.
        numpy: Any = np if is_concrete(array) else jnp
        steps = np.arange(schedule.steps).clip(max=array.shape[axis] - 1)
        array = numpy.take(numpy.asarray(array), steps, axis)
    if not broadcasts_to(array.shape, shape):
        raise ValueError(
            f"`{name}` must broadcast against the values, of shape {shape}, but has shape "
            f"{array.shape}. For one bound per series, use `bound[:, None]`."
        )
    return array


def _require_covariates_at_gaps(
    d: AutoregressiveDistribution, facts: Facts | None, are_latent: bool
) -> None:
    """Only a linear filter whose matrices are fixed can skip a gap without its covariates."""
    network = events_of(d).adapted_network
    is_spared = isinstance(network, LinearFilter) and not network.varies and not are_latent
    if layout_of(d).covariates_have_gaps and not (is_spared and integrates_gaps(events_of(d))):
        missing = (facts and facts.missing_covariate) or "A covariate is missing for a step"
        raise ValueError(
            f"{missing}, which is a gap. This model needs it there too. Add a row that holds "
            "only the covariates, or use `filters.SARIMA`."
        )


def _filled(name: str, prior: Gaps) -> Array:
    with _CountedOnce():
        missing = numpyro.sample(f"{name}_missing", prior, infer={ROLE: Role.GAPS})
    if jnp.shape(missing) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(missing)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled = prior.filled(missing)
    if has_latent_bounds(prior.series):
        numpyro.deterministic(f"{name}_filled", filled)
    return filled


class _CountedOnce(Messenger):
    """Undoes the plates and the scales round the gaps, which all series hold in one vector.

    They would multiply the Jacobian that NUTS adds for it, whose message passes through here too.
    """

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        plates = [h.name for h in active_handlers() if isinstance(h, numpyro.plate)]
        msg["infer"] = msg["infer"] | {"block_plates": plates}
        if scales := [h.scale for h in active_handlers() if isinstance(h, handlers.scale)]:
            product = math.prod(scales)
            # NumPyro adds the log density once for each entry of a scale.
            msg["scale"] = 1 / (product * np.size(product))
