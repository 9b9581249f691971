"""Finds and scores censored values, which are only known to lie at or beyond a bound."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._tails.families import MOST_SUMMED, find_family_without_tails, log_tails
from .._util.arrays import Mask, Shape, as_floats, is_concrete
from .._util.compiling import quick_jit
from ..heads._counts import NegativeBinomialCounts, PoissonCounts

# The tails of these families are integrals, which cost too much to compute at the steps that are
# not censored. All their parameters are scalars, so indexing can pick out the censored steps.
_FAMILIES_WITH_COSTLY_TAILS = (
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
    """Records which values are censored, and at which bounds.

    Both fields have the shape of the values. They are NumPy arrays unless they are traced.

    Attributes:
        side: -1 where a value is at or below its lower bound, 1 where it is at or above its upper
            bound, and 0 where it is not censored.
        bound: The bound at which each value is censored, or NaN where `side` is 0.
    """

    side: Any
    bound: Any

    @classmethod
    def of(
        cls,
        y: Array,
        lower: Array | np.ndarray | float,
        upper: Array | np.ndarray | float,
        exists: Mask,
        is_discrete: bool,
    ) -> Censoring | None:
        """Compares the values `y` with their bounds, which are NaN where there is no bound.

        Returns None if the inputs are concrete and no value is censored.
        """
        are_concrete = is_concrete(y, lower, upper, exists)
        numpy: Any = np if are_concrete else jnp
        y, low, high, exists = numpy.broadcast_arrays(
            *map(numpy.asarray, (y, lower, upper, exists))
        )
        if are_concrete:
            is_crossed = (low >= high) & exists
            if is_crossed.any():
                raise ValueError(
                    f"`lower` must be below `upper`, but got {low[is_crossed][0]} and "
                    f"{high[is_crossed][0]}."
                )
        side = numpy.where(exists, 1 * (y >= high) - 1 * (y <= low), 0)
        if is_discrete:
            low, high = numpy.floor(low), numpy.ceil(high)
        bound = numpy.where(side < 0, low, numpy.where(side > 0, high, np.nan))
        if are_concrete and not side.any():
            return None
        return cls(side, bound)


def require_tails(steps: Distribution) -> None:
    """Raises an error unless the steps are scalars whose tail probabilities can be computed."""
    if steps.event_dim:
        raise NotImplementedError(
            f"Censoring needs scalar steps, but got a {type(steps).__name__}."
        )
    if (family := find_family_without_tails(steps)) is not None:
        raise NotImplementedError(
            f"Censoring needs both tails of a {type(family).__name__} in logs, which ardist cannot "
            f"compute: it knows NumPyro's usual families, and sums up to {MOST_SUMMED:,} values. "
            "Use another family, or give the class a method `log_tails(value)` that returns "
            "log P(X <= value) and log P(X > value)."
        )


def censored_log_probs(steps: Distribution, censoring: Censoring, values: Array) -> Array:
    """Returns the log tail probability of each censored value, and 0 for the other `values`."""
    side, bound = censoring
    if type(steps) not in _FAMILIES_WITH_COSTLY_TAILS or not is_concrete(side):
        placeholder = steps.support.feasible_like(as_floats(values))
        tails = _log_tail(steps, jnp.where(side == 0, placeholder, bound), side > 0)
        return jnp.where(side == 0, 0, tails)
    indices = np.nonzero(side)
    return _log_tails_at(steps, indices, bound[indices], side[indices] > 0, side.shape)


@partial(quick_jit, static_argnums=(4,))
def _log_tails_at(
    steps: Distribution, indices: tuple[Array, ...], bound: Array, is_upper: Array, shape: Shape
) -> Array:
    """Returns an array of `shape` with log tail probabilities at `indices`, and 0 elsewhere."""
    count = len(bound)
    # Repeating some entries pads their number to a multiple of the vector width.
    padded = np.resize(np.arange(count), count + -count % _VECTOR_WIDTH)
    cells = tuple(index[padded] for index in indices)
    censored_steps = jax.tree.map(
        lambda parameter: jnp.broadcast_to(parameter, shape)[cells], steps
    )
    tails = _log_tail(censored_steps, bound[padded], is_upper[padded])
    return jnp.zeros(shape).at[indices].add(tails[:count])


def _log_tail(steps: Distribution, bound: Array, is_upper: Mask) -> Array:
    """Returns log P(X >= bound) where `is_upper`, and log P(X <= bound) elsewhere."""
    # `log_tails` gives P(X > value), so a bound with a mass is moved down to include that mass.
    # Even a continuous family may have a mass at 0.
    shift = 1 if steps.support.is_discrete else 1e-30 * (bound == 0)
    log_lower_tail, log_upper_tail = log_tails(steps, as_floats(bound) - shift * is_upper)
    return jnp.where(is_upper, log_upper_tail, log_lower_tail)
