"""A series whose steps are independent, given the latent values that their parameters hold."""

from dataclasses import replace
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from .._core.layout import Layout
from .._data.containers import Data, as_array
from .._data.timeseries.record import TimeSeries
from .._util.arrays import Shape, as_floats, as_shape, is_concrete
from .._util.supports import PaddedSupport
from ..distribution import AutoregressiveDistribution
from ..heads._counts import NegativeBinomialCounts, PoissonCounts
from ..networks import AbstractNetwork, Traits
from .censoring import Censoring, log_probs_beyond


class _NoPast(AbstractNetwork):
    traits = Traits(gaps="entries", memory=0, stays_finite=True)

    def __call__(self, x: Array, **inputs: Array) -> Array:
        return jnp.zeros((len(x), 1, *x.shape[1:], 1))  # whose outer axes no head would squeeze

    def is_exact_under(self, head: object) -> bool:
        return True


def _any_step(outputs: Array) -> Distribution:
    return dist.Normal(outputs[0, ..., 0]).to_event()


class Stepwise(AutoregressiveDistribution):
    """The base class holds the shapes, the gaps, the padding and the labels, and `steps` scores.

    So ArviZ and the refits serve it as they serve any observed series.
    """

    pytree_data_fields = ("steps", "censoring")
    steps: Distribution
    censoring: Censoring | None

    @classmethod
    def of(cls, steps: Distribution, y: Data) -> tuple[Self, Array | np.ndarray]:
        """The distribution of the series `y`, and that as an array with all its digits."""
        shape = y.shape if isinstance(y, TimeSeries) else as_array("y", y).shape
        step_rank = (y.columns is not None) if isinstance(y, TimeSeries) else steps.event_dim
        while steps.event_dim > step_rank and isinstance(steps, dist.Independent):
            steps = steps.base_dist
        fits = all(own in (1, size) for own, size in zip(steps.shape()[::-1], shape[::-1]))
        if (
            not fits
            or steps.event_dim > step_rank
            or len(steps.shape()) > len(shape)
            or len(shape) <= step_rank
        ):
            raise ValueError(
                f"A distribution of single steps must broadcast to the values' shape {shape}, but "
                f"this {type(steps).__name__} has the batch shape {steps.batch_shape} and the "
                f"event shape {steps.event_shape}. For one value per series, use `value[:, None]`."
            )
        rank = len(shape) - 1 - step_rank
        d = cls(_NoPast(), _any_step, shape[rank:])
        d.steps, d.censoring = _accurate(steps), None
        d, x = d._with(d._events.expand(shape[:rank]))._read_unrounded("y", y, with_gaps=True)
        d._refuse_invalid()
        return d, x

    def _refuse_invalid(self) -> None:
        exists = self._events.exists
        if (
            self.steps.event_dim
            and is_concrete(exists)
            and (exists.any(-1) != exists.all(-1)).any()
        ):
            raise NotImplementedError(
                f"`y` has steps that are partly missing, but {type(self.steps).__name__} scores "
                "only whole ones. Mark all of each such step as missing."
            )
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(self.steps) if is_concrete(leaf)]
        if any(np.isnan(leaf).any() for leaf in leaves):
            raise ValueError(
                "A parameter of the distribution is NaN. Even at a gap or in the padding, that "
                "spoils the gradient. Covariates are NaN there, so use `np.nan_to_num` on them."
            )

    @property
    def _layout_of_values(self) -> Layout:
        dtype = jnp.result_type(int if self.is_discrete else float)
        return replace(
            self._layout, is_discrete=self.is_discrete, has_masses=self.is_discrete, dtype=dtype
        )

    @property
    def _scored(self) -> Any:
        """Which of the values that `steps` scores exist."""
        exists = self._events.exists
        return exists.all(-1) if self.steps.event_dim else exists

    def step_log_probs(self, x: Data) -> Float[Array, "..."]:
        d, x = self._read("x", x)
        steps, scored = d.steps, d._scored
        is_exact = scored if d.censoring is None else scored & (d.censoring.side == 0)
        if is_concrete(x, is_exact, steps.support) and d._validate_args:
            with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
                is_bad = np.asarray(is_exact & ~steps.support(np.asarray(x)))
            if is_bad.any():
                raise ValueError(
                    f"`y` holds {np.broadcast_to(x, is_bad.shape + steps.event_shape)[is_bad][0]}, "
                    f"which is outside the support of {type(steps).__name__}. Correct it, or make "
                    "it NaN, which is a gap."
                )
        is_inside = steps.support(x)
        placeholder = steps.support.feasible_like(as_floats(x))
        is_used = (is_exact & is_inside)[(..., *[None] * steps.event_dim)]
        inside = jnp.where(
            is_used, x, placeholder.astype(x.dtype) if d.is_discrete else placeholder
        )
        terms = steps.log_prob(inside.astype(int) if d.is_discrete else inside)
        terms = jnp.where(is_exact, jnp.where(is_inside, terms, -jnp.inf), 0)
        if d.censoring is not None:
            terms += jnp.where(scored, log_probs_beyond(steps, d.censoring, placeholder), 0)
        return terms.sum(range(steps.event_dim - len(d.step_shape), 0))

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        return self.step_log_probs(value).sum(-1)

    def conditionals(self, x: Data) -> Distribution:
        """The steps' true values, before any censoring."""
        return self.steps.expand(self.shape()[: len(self.shape()) - self.steps.event_dim])

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:  # type: ignore[override]
        return self.conditionals(()).sample(key, sample_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        ndim = self.event_dim - self.steps.event_dim
        side = 0 if self.censoring is None else self.censoring.side
        is_exact: Any = self._events.exists & (side == 0)
        return PaddedSupport(self.steps.support, is_exact, ndim)

    @property
    def is_discrete(self) -> bool:
        return self.steps.support.is_discrete

    @property
    def dtype(self) -> np.dtype:
        return jax.eval_shape(self.steps.sample, jax.random.key(0)).dtype

    def expand(self, batch_shape: int | Shape) -> Self:
        if (
            np.broadcast_shapes(as_shape("batch_shape", batch_shape), self.batch_shape)
            != self.batch_shape
        ):
            raise ValueError(
                f"A `plate` or a `mask` gave `observe` the batch shape {batch_shape}, but its data "
                f"have {self.batch_shape}, since it takes whole series. Call it outside any plate "
                "over time, and give a plate over series the default `dim`."
            )
        return self

    def forecast(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Its later steps have no parameters until the model runs again.")


def _accurate(steps: Distribution) -> Distribution:
    """NumPyro's distributions of counts lose digits in float32, and have no accurate tails."""

    def log(positive: Any) -> Array:
        return jnp.log(jnp.maximum(array := as_floats(positive), jnp.finfo(array.dtype).tiny))

    if isinstance(steps, dist.ExpandedDistribution):
        return _accurate(steps.base_dist)
    if type(steps) is dist.Poisson:
        return PoissonCounts(log(steps.rate))
    if isinstance(steps, dist.GammaPoisson):
        return NegativeBinomialCounts(log(steps.mean), log(steps.concentration))
    return steps
