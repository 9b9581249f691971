"""A series whose steps are independent, given the latent values that their parameters hold."""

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
from .censoring import Censoring, log_probs_beyond

_FINITE_EVERYWHERE = dist.Normal, dist.StudentT, PoissonCounts, NegativeBinomialCounts


class SingleSteps(Distribution):
    """What `observe` makes of a distribution of single steps. A whole series is one event.

    Attributes:
        steps: The distribution of each step. It broadcasts to the values.
        exists: Which entries are neither gaps nor padding, in the shape of the values.
        lengths: Each series' steps, gaps included, or None if all the series are whole.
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
        """The distribution of the series `y`, and that as an array with all its digits."""
        shape = y.shape if isinstance(y, TimeSeries) else as_array("y", y).shape
        step_rank = (y.columns is not None) if isinstance(y, TimeSeries) else steps.event_dim
        while steps.event_dim > step_rank and isinstance(steps, dist.Independent):
            steps = steps.base_dist
        _require_broadcast(steps, shape, step_rank)
        time_axis, is_discrete = len(shape) - 1 - step_rank, steps.support.is_discrete
        layout = ValueLayout(
            position_shape=(shape[time_axis],),
            step_shape=shape[time_axis + 1 :],
            dtype=jnp.result_type(int if is_discrete else float),
            is_discrete=is_discrete,
            has_masses=is_discrete,
        )
        labels, values = read_single_steps("y", y, layout)
        exists = ~(np.isnan(np.asarray(values)) if is_concrete(values) else jnp.isnan(values))
        is_ragged = isinstance(y, TimeSeries) and facts_of(unmasked(y)).is_ragged
        lengths = unmasked(y).lengths if is_ragged else None  # type: ignore[arg-type]
        _refuse_unusable(steps := _accurate(steps), exists)
        return cls(steps, exists, lengths, layout, labels), values

    def replace(self, **fields: Any) -> Self:
        new = copy.copy(self)
        new.__dict__.update(fields)
        return new

    def step_log_probs(self, x: Data) -> Float[Array, "*batch steps"]:
        """Each step's term, which is 0 at a gap and in the padding."""
        x, steps, censoring = as_array("y", x), self.steps, self.censoring
        is_scored = self.exists.any(-1) if steps.event_dim else self.exists
        is_exact = is_scored if censoring is None else is_scored & (censoring.side == 0)
        if has_marginals(steps):
            placeholder = steps.support.feasible_like(as_floats(x))
            x = jnp.where(self.exists, x, placeholder.astype(x.dtype))
        if self._validate_args:
            _require_support(steps, x, is_exact)
        # Outside `jit`, as in NumPyro's search for a start, each operation would be a program.
        score = _compiled_log_probs if type(steps) in _FINITE_EVERYWHERE else _exact_log_probs
        terms = score(steps, x, self.exists, is_exact)
        if censoring is not None:
            terms += jnp.where(is_scored, log_probs_beyond(steps, censoring, x), 0)
        return terms.sum(range(steps.event_dim - len(self.layout.step_shape), 0))

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        return self.step_log_probs(value).sum(-1)

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        """The steps' true values, before any censoring."""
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
                f"have {self.batch_shape}, since it takes whole series. Call it outside any plate "
                "over time, and give a plate over series the default `dim`."
            )
        return self

    def mask(self, mask: Data) -> Distribution:
        if not isinstance(mask, bool):
            mask = as_array("mask", Alignment(self.labels, 0, "any").read("mask", mask, ["series"]))
            refuse_missing("mask", mask)
        return super().mask(mask)


def _exact_log_probs(steps: Distribution, x: Array, exists: Mask, is_exact: Mask) -> Array:
    """The terms of the values that are known exactly, and 0 for the others."""
    placeholder, is_inside = steps.support.feasible_like(as_floats(x)), steps.support(x)
    is_used = (is_exact & is_inside)[(..., *[None] * steps.event_dim)]
    if steps.support.is_discrete:
        inside = jnp.where(is_used, x, placeholder.astype(x.dtype)).astype(int)
    else:
        inside = jnp.where(is_used, x, placeholder)
    score = partial(_log_probs_of_observed, steps, inside, exists)
    # The density may overflow at the placeholder, which would make its gradient NaN.
    is_safe = isinstance(steps, _FINITE_EVERYWHERE) or (is_concrete(is_exact) and is_exact.all())
    terms = score() if is_safe else with_finite_gradients(score)
    return jnp.where(is_exact, jnp.where(is_inside, terms, -jnp.inf), 0)


_compiled_log_probs = quick_jit(_exact_log_probs)


def _log_probs_of_observed(steps: Distribution, x: Array, exists: Mask) -> Array:
    if not steps.event_dim:
        return steps.log_prob(x)
    is_partial = exists.any(-1) != exists.all(-1)
    if has_marginals(steps) and not (is_concrete(is_partial) and not is_partial.any()):
        return marginal_log_prob(steps, x, jnp.asarray(exists))
    return jnp.where(is_partial, jnp.nan, steps.log_prob(x))


def _require_broadcast(steps: Distribution, shape: Shape, step_rank: int) -> None:
    has_steps = steps.event_dim <= step_rank < len(shape)
    if not (has_steps and broadcasts_to(steps.shape(), shape)):
        raise ValueError(
            f"A distribution of single steps must broadcast to the values' shape {shape}, but "
            f"this {type(steps).__name__} has the batch shape {steps.batch_shape} and the "
            f"event shape {steps.event_shape}. For one value per series, use `value[:, None]`."
        )


def _refuse_unusable(steps: Distribution, exists: Mask) -> None:
    if steps.event_dim and is_concrete(exists) and (exists.any(-1) != exists.all(-1)).any():
        require_marginals(steps)
    parameters = [np.asarray(leaf) for leaf in jax.tree.leaves(steps) if is_concrete(leaf)]
    if any(np.isnan(parameter).any() for parameter in parameters):
        raise ValueError(
            "A parameter of the distribution is NaN. Even at a gap or in the padding, that "
            "spoils the gradient. Covariates are NaN there, so use `np.nan_to_num` on them."
        )


def _require_support(steps: Distribution, x: Array, is_exact: Mask) -> None:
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
def _finite_log(positive: Any) -> Array:
    return jnp.log(jnp.maximum(array := as_floats(positive), jnp.finfo(array.dtype).tiny))


def _accurate(steps: Distribution) -> Distribution:
    """NumPyro's distributions of counts lose digits in float32."""
    if isinstance(steps, dist.ExpandedDistribution):
        return _accurate(steps.base_dist)
    if type(steps) is dist.Poisson:
        return PoissonCounts(_finite_log(steps.rate))
    if isinstance(steps, dist.GammaPoisson):
        return NegativeBinomialCounts(_finite_log(steps.mean), _finite_log(steps.concentration))
    return steps
