"""Turns a NumPyro distribution of independent steps into the distribution of a series."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._core.layout import ValueLayout
from .._data.alignment import Alignment
from .._data.containers import Data, as_array, refuse_missing
from .._data.labels import Labels
from .._data.timeseries.record import TimeSeries, facts_of, unmasked
from .._labelling.future import Lengths
from .._labelling.reading import read_single_steps
from .._util.arrays import Mask, Shape, as_floats, as_shape, broadcasts_to, is_concrete
from .._util.compiling import quick_jit
from .._util.overflow import with_finite_gradients
from .._util.partial_steps import has_marginals, marginal_log_prob, require_marginals
from .._util.supports import PaddedSupport
from ..heads._counts import NegativeBinomialCounts, PoissonCounts
from .censoring import Censoring, censored_log_probs

# The log densities of these families are finite at any placeholder value.
_FINITE_EVERYWHERE = dist.Normal, dist.StudentT, PoissonCounts, NegativeBinomialCounts


class SingleSteps(Distribution):
    """The distribution of a series whose steps are independent, given their parameters.

    `observe` wraps a distribution of independent steps in this class, so that a whole series is one
    event.

    Attributes:
        steps: The distribution of each step, which broadcasts to the values.
        exists: A mask of the entries that are neither gaps nor padding, in the shape of the values.
        lengths: The number of steps in each series, gaps included, or None if none is padded.
        censoring: Which values are censored, or None.
        layout: The shape and the kind of one series' values.
        labels: The ids, times and names of the values.
    """

    pytree_data_fields = ("steps", "exists", "lengths", "censoring")
    pytree_aux_fields = ("layout", "labels")

    def __init__(
        self,
        steps: Distribution,
        exists: Mask,
        lengths: Lengths,
        layout: ValueLayout,
        labels: Labels,
    ) -> None:
        self.steps, self.exists, self.lengths = steps, exists, lengths
        self.censoring: Censoring | None = None
        self.layout, self.labels = layout, labels
        super().__init__(exists.shape[: -len(layout.event_shape)], layout.event_shape)

    @classmethod
    def of(cls, steps: Distribution, y: Data) -> tuple[Self, Array | np.ndarray]:
        """Returns the distribution of the series `y`, and the values of `y`, unrounded."""
        if isinstance(y, TimeSeries):
            shape = y.shape
            step_rank = 0 if y.columns is None else 1
        else:
            shape = as_array("y", y).shape
            step_rank = steps.event_dim
        while steps.event_dim > step_rank and isinstance(steps, dist.Independent):
            steps = steps.base_dist
        _require_broadcast(steps, shape, step_rank)
        time_axis = len(shape) - 1 - step_rank
        is_discrete = steps.support.is_discrete
        layout = ValueLayout(
            position_shape=(shape[time_axis],),
            step_shape=shape[time_axis + 1 :],
            dtype=jnp.result_type(int if is_discrete else float),
            is_discrete=is_discrete,
            has_masses=is_discrete,
        )
        labels, values = read_single_steps("y", y, layout)
        exists = ~(np.isnan(np.asarray(values)) if is_concrete(values) else jnp.isnan(values))
        lengths = None
        if isinstance(y, TimeSeries) and facts_of(unmasked(y)).is_ragged:
            lengths = unmasked(y).lengths
        steps = _with_accurate_counts(steps)
        _check_steps(steps, exists)
        return cls(steps, exists, lengths, layout, labels), values

    def replace(self, **fields: object) -> Self:
        """Returns a copy in which the given attributes have new values."""
        d = copy.copy(self)
        d.__dict__.update(fields)
        return d

    def step_log_probs(self, x: Data) -> Float[Array, "*batch steps"]:
        """Returns the log density of each step, which is 0 at a gap and in the padding."""
        x = as_array("y", x)
        steps, censoring = self.steps, self.censoring
        is_scored = self.exists.any(-1) if steps.event_dim else self.exists
        is_exact = is_scored if censoring is None else is_scored & (censoring.side == 0)
        if has_marginals(steps):
            placeholder = steps.support.feasible_like(as_floats(x))
            x = jnp.where(self.exists, x, placeholder.astype(x.dtype))
        if self._validate_args:
            _require_support(steps, x, is_exact)
        if type(steps) in _FINITE_EVERYWHERE:
            # Outside `jit`, as in NumPyro's search for a start, JAX would compile each operation.
            terms = _compiled_exact_log_probs(steps, x, self.exists, is_exact)
        else:
            terms = _exact_log_probs(steps, x, self.exists, is_exact)
        if censoring is not None:
            terms += jnp.where(is_scored, censored_log_probs(steps, censoring, x), 0)
        return terms.sum(range(steps.event_dim - len(self.layout.step_shape), 0))

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        return self.step_log_probs(value).sum(-1)

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        """Draws the true values of the steps, before any censoring."""
        batch_shape = self.shape()[: len(self.shape()) - self.steps.event_dim]
        return self.steps.expand(batch_shape).sample(key, sample_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        side = 0 if self.censoring is None else self.censoring.side
        is_exact: Any = self.exists & (side == 0)
        return PaddedSupport(self.steps.support, is_exact, self.event_dim - self.steps.event_dim)

    @property
    def is_discrete(self) -> bool:
        return self.layout.is_discrete

    def expand(self, batch_shape: int | Shape) -> Self:
        shape = as_shape("batch_shape", batch_shape)
        if np.broadcast_shapes(shape, self.batch_shape) != self.batch_shape:
            raise ValueError(
                f"A `plate` or a `mask` gave `observe` the batch shape {batch_shape}, but its data "
                f"have {self.batch_shape}, since `observe` takes whole series. Call it outside any "
                "plate over time, and give a plate over series the default `dim`."
            )
        return self

    def mask(self, mask: Data) -> Distribution:
        if not isinstance(mask, bool):
            mask = as_array("mask", Alignment(self.labels, 0, "any").read("mask", mask, ["series"]))
            refuse_missing("mask", mask)
        return super().mask(mask)


def _exact_log_probs(steps: Distribution, x: Array, exists: Mask, is_exact: Mask) -> Array:
    """Returns the log density of each value that is known exactly, and 0 for the other values."""
    placeholder = steps.support.feasible_like(as_floats(x))
    is_in_support = steps.support(x)
    is_usable = (is_exact & is_in_support)[(..., *[None] * steps.event_dim)]
    if steps.support.is_discrete:
        safe_x = jnp.where(is_usable, x, placeholder.astype(x.dtype)).astype(int)
    else:
        safe_x = jnp.where(is_usable, x, placeholder)
    log_probs = partial(_log_probs_of_observed, steps, safe_x, exists)
    # The density may overflow at the placeholder, which would make its gradient NaN.
    is_safe = isinstance(steps, _FINITE_EVERYWHERE) or (is_concrete(is_exact) and is_exact.all())
    terms = log_probs() if is_safe else with_finite_gradients(log_probs)
    return jnp.where(is_exact, jnp.where(is_in_support, terms, -jnp.inf), 0)


_compiled_exact_log_probs = quick_jit(_exact_log_probs)


def _log_probs_of_observed(steps: Distribution, x: Array, exists: Mask) -> Array:
    """Returns the log density of the entries of each step that exist.

    A partly observed vector gets its marginal density, or NaN if its family has no marginals.
    """
    if not steps.event_dim:
        return steps.log_prob(x)
    is_partial = exists.any(-1) != exists.all(-1)
    if has_marginals(steps) and (not is_concrete(is_partial) or is_partial.any()):
        return marginal_log_prob(steps, x, jnp.asarray(exists))
    return jnp.where(is_partial, jnp.nan, steps.log_prob(x))


def _require_broadcast(steps: Distribution, shape: Shape, step_rank: int) -> None:
    has_time_axis = steps.event_dim <= step_rank < len(shape)
    if not (has_time_axis and broadcasts_to(steps.shape(), shape)):
        raise ValueError(
            f"A distribution of independent steps must broadcast to the values' shape {shape}, but "
            f"this {type(steps).__name__} has the batch shape {steps.batch_shape} and the "
            f"event shape {steps.event_shape}. For one value per series, use `value[:, None]`."
        )


def _check_steps(steps: Distribution, exists: Mask) -> None:
    """Raises an error if `steps` cannot score a partly observed vector, or has a NaN parameter."""
    if steps.event_dim and is_concrete(exists) and (exists.any(-1) != exists.all(-1)).any():
        require_marginals(steps)
    parameters = [np.asarray(leaf) for leaf in jax.tree.leaves(steps) if is_concrete(leaf)]
    if any(np.isnan(parameter).any() for parameter in parameters):
        raise ValueError(
            "A parameter of the distribution is NaN, which spoils the gradient even at a gap or in "
            "the padding. Covariates are NaN at those steps, so use `np.nan_to_num` on them."
        )


def _require_support(steps: Distribution, x: Array, is_exact: Mask) -> None:
    """Raises an error if a concrete value that is known exactly is outside the support."""
    if not is_concrete(x, is_exact, steps.support):
        return
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        is_outside = np.asarray(is_exact & ~steps.support(np.asarray(x)))
    if is_outside.any():
        value = np.broadcast_to(x, is_outside.shape + steps.event_shape)[is_outside][0]
        raise ValueError(
            f"`y` holds {value}, which is outside the support of {type(steps).__name__}. Correct "
            "it, or make it NaN, which is a gap."
        )


@quick_jit
def _finite_log(x: Array) -> Array:
    """Returns `log(x)`, with 0 raised to the smallest normal float so that its log is finite."""
    x = as_floats(x)
    return jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))


def _with_accurate_counts(steps: Distribution) -> Distribution:
    """Replaces NumPyro's distributions of counts, which lose digits in float32, with ardist's."""
    if isinstance(steps, dist.ExpandedDistribution):
        return _with_accurate_counts(steps.base_dist)
    if type(steps) is dist.Poisson:
        return PoissonCounts(_finite_log(steps.rate))
    if isinstance(steps, dist.GammaPoisson):
        return NegativeBinomialCounts(_finite_log(steps.mean), _finite_log(steps.concentration))
    return steps
