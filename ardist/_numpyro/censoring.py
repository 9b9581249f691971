"""Censored values, which are only known to lie at or beyond a bound."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import logsumexp
from jax.scipy.special import gammainc, gammaincc, log_ndtr
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._util.arrays import Mask, as_floats, is_concrete
from ..heads._counts import NegativeBinomialCounts, PoissonCounts
from ..heads._student import Student
from ..heads._tails import tails

_MOST_SUMMED = 1000
# The parameters that `_log_tail` can take out of a batch of each family, and how to rebuild it.
_FAMILIES: Mapping[type, tuple[tuple[str, ...], Callable[..., Distribution]]] = MappingProxyType(
    {
        dist.StudentT: (("df", "loc", "scale"), Student),
        PoissonCounts: (("log_mean",), PoissonCounts),
        NegativeBinomialCounts: (("log_mean", "log_concentration"), NegativeBinomialCounts),
    }
)


class Censoring(NamedTuple):
    """Both have the values' shape. They are NumPy arrays while they are concrete."""

    side: Any  # -1 where a value is at or below its lower bound, 1 at or above its upper, else 0
    bound: Any  # that bound, or NaN

    @classmethod
    def of(
        cls, y: Array, low: Any, high: Any, exists: Mask, is_discrete: bool
    ) -> "Censoring | None":
        """The bounds are NaN where there is none. The result is None if no value is censored."""
        is_known = is_concrete(y, low, high, exists)
        numpy: Any = np if is_known else jnp
        y, low, high, exists = numpy.broadcast_arrays(*map(numpy.asarray, (y, low, high, exists)))
        if is_known and (is_crossed := (low >= high) & exists).any():
            raise ValueError(
                f"`lower` must be below `upper`, but got {low[is_crossed][0]} and "
                f"{high[is_crossed][0]}."
            )
        side = numpy.where(exists, 1 * (y >= high) - 1 * (y <= low), 0)
        if is_discrete:
            low, high = numpy.floor(low), numpy.ceil(high)
        bound = numpy.where(side < 0, low, numpy.where(side > 0, high, np.nan))
        return None if is_known and not side.any() else cls(side, bound)


def log_probs_beyond(steps: Distribution, censoring: Censoring, inside: Array) -> Array:
    """The log probability of each censored value, and 0 elsewhere. `inside` is in the support."""
    side, bound = censoring
    family = next((found for kind, found in _FAMILIES.items() if isinstance(steps, kind)), None)
    if family is None or not is_concrete(side):
        steps = steps if family is None else family[1](*(getattr(steps, k) for k in family[0]))
        return jnp.where(
            side == 0, 0, _log_tail(steps, jnp.where(side == 0, inside, bound), side > 0)
        )
    # These tails are integrals, which cost too much to compute where nothing is censored.
    at = np.nonzero(side)
    own = family[1](*(jnp.broadcast_to(getattr(steps, k), side.shape)[at] for k in family[0]))
    return jnp.zeros(side.shape).at[at].set(_log_tail(own, jnp.asarray(bound[at]), side[at] > 0))


def _log_tail(steps: Distribution, bound: Array, is_upper: Any) -> Array:
    """The log probability of `bound` or more where `is_upper`, and else of `bound` or less."""
    bound = as_floats(bound)
    if isinstance(steps, dist.Normal | dist.LogNormal):
        z = (
            (bound if isinstance(steps, dist.Normal) else jnp.log(bound)) - steps.loc
        ) / steps.scale
        return log_ndtr(jnp.where(is_upper, -z, z))
    if isinstance(steps, dist.Gamma | dist.Exponential):
        shape, x = getattr(steps, "concentration", 1.0), steps.rate * bound
        return jnp.log(jnp.where(is_upper, gammaincc(shape, x), gammainc(shape, x)))
    is_discrete = steps.support.is_discrete
    try:
        below, above = tails(steps, bound - (is_discrete & is_upper))
    except NotImplementedError:
        return _log_tail_by_summation(steps, bound, is_upper)
    tail = jnp.where(is_upper, above, below)
    is_lost = tail < jnp.finfo(tail.dtype).tiny ** 0.5
    # So far out, a tail is nearly all in its first value. Unlike 0, that still has a gradient.
    return jnp.where(is_lost, steps.log_prob(bound), jnp.log(jnp.where(is_lost, 1, tail)))


def _log_tail_by_summation(steps: Distribution, bound: Array, is_upper: Any) -> Array:
    if not (steps.support.is_discrete and getattr(steps.support, "lower_bound", None) == 0):
        raise NotImplementedError(
            f"Censoring needs a distribution with a `cdf`, or one of counts, but got "
            f"{type(steps).__name__}."
        )

    def log_mass(counts: Array) -> Array:
        is_possible = steps.support(counts)
        return jnp.where(is_possible, steps.log_prob(jnp.where(is_possible, counts, 0)), -jnp.inf)

    counts = jnp.arange(_MOST_SUMMED).reshape(-1, *[1] * bound.ndim)
    masses = jax.vmap(log_mass)(counts + jnp.zeros(bound.shape, int))
    is_beyond = jnp.where(is_upper, counts >= bound, counts <= bound)
    # If the sum misses any mass, the result is NaN, and not a wrong number.
    is_complete = logsumexp(masses, 0) > -1e-4
    return jnp.where(is_complete, logsumexp(masses, 0, where=is_beyond), jnp.nan)
