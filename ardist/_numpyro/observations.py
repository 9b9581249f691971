"""The site of an observed series, with its gaps and its censored values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Shaped
from numpyro import handlers
from numpyro.distributions import Distribution

from .._core.gaps import integrates_gaps
from .._data.containers import Data, as_array
from .._data.timeseries.record import Facts, TimeSeries, facts_of
from .._util.compat import active_handlers
from ..distribution import AutoregressiveDistribution, events_of, layout_of, read_unrounded
from ..filters._linear import LinearFilter
from .censoring import Censoring, as_bound
from .continuation import Continuation
from .latent_gaps import Gaps, gaps_of, has_latent_bounds
from .single_steps import Stepwise
from .sites import BOUNDS, GAPS, refuse_repeated_series, unwrap


def observe(
    name: str,
    d: Distribution,
    y: Data | None,
    *,
    lower: Data | None = None,
    upper: Data | None = None,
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

    Returns:
        The values of `y`, with any latent ones filled.
    """
    if not isinstance(d, Distribution) or (
        unwrap(d)[0] is not None and not isinstance(d, AutoregressiveDistribution)
    ):
        raise TypeError(
            "`d` must be an AutoregressiveDistribution, or a NumPyro distribution of single "
            f"steps, but got {d!r:.80}."
        )
    if y is None:
        return numpyro.sample(name, d)
    if isinstance(d, AutoregressiveDistribution):
        d, unrounded = read_unrounded(d, "y", y, with_gaps=True, reorders=True)
    else:
        d, unrounded = Stepwise.of(d, y)
    if any(isinstance(handler, Continuation) for handler in active_handlers()):
        # That handler knows the past, and draws the future.
        return _observed(name, d, unrounded, {})
    facts = facts_of(y) if isinstance(y, TimeSeries) else None
    _require_covariates_at_gaps(d, facts)
    y = as_array("y", unrounded)
    infer, censoring = dict[str, Any](), None
    if lower is not None or upper is not None:
        infer[BOUNDS] = as_bound("lower", lower, d, y), as_bound("upper", upper, d, y)
        censoring = Censoring.of(d, y, *infer[BOUNDS])
    # A `TimeSeries` knows whether it has gaps, even if its values are traced.
    may_be_latent = facts is None or facts.has_gaps or censoring is not None
    if isinstance(d, Stepwise):
        if censoring is not None and d.steps.event_dim:
            raise NotImplementedError(
                f"Censoring needs scalar steps, but got a {type(d.steps).__name__}."
            )
        d.censoring = censoring
    elif may_be_latent and (prior := gaps_of(d, y, censoring)) is not None:
        return _observed(name, d, _filled(name, prior), infer | {GAPS: prior.gaps})
    return _observed(name, d, unrounded, infer)


def _filled(name: str, prior: Gaps) -> Array:
    missing = _sample_once(f"{name}_missing", prior)
    if jnp.shape(missing) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(missing)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled = prior.filled(missing)
    if has_latent_bounds(prior.series):
        numpyro.deterministic(f"{name}_filled", filled)
    return filled


def _require_covariates_at_gaps(d: AutoregressiveDistribution, facts: Facts | None) -> None:
    """Only a linear filter whose matrices are fixed can skip a gap without its covariates."""
    network = events_of(d).adapted_network
    is_spared = isinstance(network, LinearFilter) and not network.varies
    if layout_of(d).covariates_have_gaps and not (is_spared and integrates_gaps(events_of(d))):
        missing = (facts and facts.missing_covariate) or "A covariate is missing for a step"
        raise ValueError(
            f"{missing}, which is a gap. This model needs it there too. Add a row that holds "
            "only the covariates, or use `filters.SARIMA`."
        )


def _observed(
    name: str, d: AutoregressiveDistribution, y: Array | np.ndarray, infer: dict[str, Any]
) -> Array:
    with handlers.trace() as trace:
        value = numpyro.sample(name, d, obs=y, infer=infer)
    refuse_repeated_series(trace)
    return as_array(name, value)


def _sample_once(name: str, prior: Gaps) -> Array:
    """The gaps of all series share one vector. A plate or a scale would multiply its Jacobian."""
    stack = active_handlers()
    before = stack.copy()
    stack[:] = [h for h in before if not isinstance(h, numpyro.plate | handlers.scale)]
    try:
        return numpyro.sample(name, prior)
    finally:
        stack[:] = before
