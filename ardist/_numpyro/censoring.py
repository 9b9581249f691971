"""Censored values, which are only known to lie at or beyond a bound."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._tails.families import MOST_SUMMED, log_tails, without_accurate_tails
from .._util.arrays import Mask, Shape, as_floats, is_concrete
from .._util.compiling import quick_jit
from ..heads._counts import NegativeBinomialCounts, PoissonCounts

# Their tails are integrals, which cost too much to compute where nothing is censored. All their
# parameters are scalars, so the censored steps can be picked out of them.
_COSTLY = (
    dist.StudentT,
    dist.Gamma,
    dist.Chi2,
    dist.InverseGamma,
    dist.HalfNormal,
    dist.HalfCauchy,
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
    dist.ZeroInflatedPoisson,
    dist.BinomialLogits,
    dist.BinomialProbs,
    PoissonCounts,
    NegativeBinomialCounts,
)
# The integrals take half the time if their number is a multiple of a CPU's vector width.
_VECTOR_WIDTH = 16


class Censoring(NamedTuple):
    """Both have the values' shape. They are NumPy arrays while they are concrete."""

    side: Any  # -1 where a value is at or below its lower bound, 1 at or above its upper, else 0
    bound: Any  # that bound, or NaN

    @classmethod
    def of(cls, y: Array, low: Any, high: Any, exists: Mask, is_discrete: bool) -> Censoring | None:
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


def require_tails(steps: Distribution) -> None:
    if steps.event_dim:
        raise NotImplementedError(
            f"Censoring needs scalar steps, but got a {type(steps).__name__}."
        )
    if (family := without_accurate_tails(steps)) is not None:
        raise NotImplementedError(
            f"Censoring needs both tails of a {type(family).__name__} in logs, which ardist cannot "
            f"compute: it knows NumPyro's usual families, and sums up to {MOST_SUMMED:,} values. "
            "Use another family, or give the class a method `log_tails(value)` that returns "
            "log P(X <= value) and log P(X > value)."
        )


def log_probs_beyond(steps: Distribution, censoring: Censoring, values: Array) -> Array:
    """The log probability of each of the `values` that is censored, and 0 elsewhere."""
    side, bound = censoring
    if type(steps) not in _COSTLY or not is_concrete(side):
        inside = steps.support.feasible_like(as_floats(values))
        tails = _log_tail(steps, jnp.where(side == 0, inside, bound), side > 0)
        return jnp.where(side == 0, 0, tails)
    at = np.nonzero(side)
    return _log_probs_at(steps, at, bound[at], side[at] > 0, side.shape)


@partial(quick_jit, static_argnums=(4,))
def _log_probs_at(
    steps: Distribution, at: tuple[Array, ...], bound: Array, is_upper: Array, shape: Shape
) -> Array:
    count = len(bound)
    picks = np.resize(np.arange(count), count + -count % _VECTOR_WIDTH)
    cells = tuple(index[picks] for index in at)
    censored = jax.tree.map(lambda parameter: jnp.broadcast_to(parameter, shape)[cells], steps)
    tails = _log_tail(censored, bound[picks], is_upper[picks])
    return jnp.zeros(shape).at[at].add(tails[:count])


def _log_tail(steps: Distribution, bound: Any, is_upper: Any) -> Array:
    """The log probability of `bound` or more where `is_upper`, and else of `bound` or less."""
    # The upper tail leaves out its own value, and a continuous family may have a mass at 0.
    just_below = 1 if steps.support.is_discrete else 1e-30 * (bound == 0)
    below, above = log_tails(steps, as_floats(bound) - just_below * is_upper)
    return jnp.where(is_upper, above, below)
