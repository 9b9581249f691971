"""Missing values as latent variables."""

import copy
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray, Shaped
from numpyro.distributions import biject_to, constraints, transforms

from .._base.arrays import is_concrete
from .._base.containers import Data
from .._base.private_names import has_unconstrained_form
from .._distribution import (
    AutoregressiveDistribution,
    as_events,
    position_shape,
    require_distribution,
    takes_gaps,
    with_gaps,
)
from .sites import GAPS


def observe(name: str, d: AutoregressiveDistribution, y: Data | None) -> Shaped[Array, "..."]:
    """Like `numpyro.sample(name, d, obs=y)`, but each NaN in `y` is a gap.

    A filter under its own head integrates the gaps out. For any other distribution they become the
    latent site `name + "_missing"`: one vector, in the row-major order of `y`. Their only density
    is that of `d`, so the posterior is exact. Padding is never latent.

    Args:
        name: The name of the observed site.
        d: A distribution. Latent gaps need a continuous head.
        y: `(..., *event_shape)`; for latent gaps, not traced. None samples `d`.

    Returns:
        `y`, with any latent gaps filled.
    """
    require_distribution("d", d)
    if y is None:
        return numpyro.sample(name, d)
    y, positions = as_events("y", d, y, may_have_gaps=True), position_shape(d)
    if takes_gaps(d):
        return numpyro.sample(name, with_gaps("y", d, y), obs=y)
    if not is_concrete(y, d.counted):
        raise TypeError(
            "`observe` must see where the gaps are, but `y` or `lengths` is traced. Keep "
            "them NumPy arrays, since slicing a JAX array in a model traces it, and do not use "
            "subsampling or `jit_model_args`."
        )
    step_axes = (..., *[None] * len(d.step_shape))
    values, counted = np.broadcast_arrays(np.asarray(y), d.counted[step_axes])
    gaps = np.isnan(values) & counted
    if not gaps.any():
        return numpyro.sample(name, d, obs=y)
    if d.is_discrete:
        raise ValueError(
            f"`y` holds {gaps.sum()} NaN, but NUTS cannot sample a gap in discrete data. Fill gaps "
            "with `d.impute`, or split the series at them and use `lengths=`."
        )
    guess = _interpolate(np.where(counted, values, np.nan), math.prod(positions), d.step_shape)
    prior = Gaps(d, np.where(gaps, guess, values).astype(d.dtype), gaps)
    missing = numpyro.sample(f"{name}_missing", prior, infer={"block_plates": _EveryPlate()})
    if jnp.shape(missing) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(missing)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled = jnp.asarray(np.where(gaps, 0, values), d.dtype).at[gaps.nonzero()].set(missing)
    return numpyro.sample(name, d, obs=filled, infer={GAPS: gaps})


class _EveryPlate:
    """The gaps of all series share one vector, which no plate may expand."""

    def __contains__(self, name: str) -> bool:
        return True


def _interpolate(values: np.ndarray, steps: int, step_shape: tuple[int, ...]) -> np.ndarray:
    """Straight lines through the gaps of each series and component."""
    columns = values.reshape(-1, steps, math.prod(step_shape)).swapaxes(1, 2).copy()
    for column in (column for series in columns for column in series):
        known = np.flatnonzero(np.isfinite(column))
        column[:] = np.interp(np.arange(steps), known, column[known]) if known.size else 0
    return columns.swapaxes(1, 2).reshape(values.shape)


class _Near(constraints.Constraint):
    """The constraint `base`, whose unconstrained form is centred on a guess.

    NumPyro starts every latent within 2 of 0 in that form, whatever the units of the data.
    """

    def __init__(self, base: constraints.Constraint, centre: Array, spread: Array) -> None:
        self.base, self.centre, self.spread = base, centre, spread

    def __call__(self, x: Array) -> Array:
        return self.base(x)

    def feasible_like(self, prototype: Array) -> Array:
        return self.base.feasible_like(prototype)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.centre, self.spread), (("base", "centre", "spread"), {})


@biject_to.register(_Near)
def _from_unconstrained(near: _Near) -> transforms.Transform:
    affine = transforms.AffineTransform(near.centre, near.spread)
    return transforms.ComposeTransform([affine, biject_to(near.base)])


def _support_of_gaps(d: AutoregressiveDistribution, guess: np.ndarray, gaps: np.ndarray) -> _Near:
    base = d.support.base_constraint
    if base.event_dim or not has_unconstrained_form(base):
        raise NotImplementedError(
            f"`observe` needs a support that bounds each number alone, but the head's is {base}. "
            "Use `d.impute`."
        )
    base = jax.tree.map(lambda bound: jnp.broadcast_to(bound, gaps.shape)[gaps], base)
    centre = jnp.nan_to_num(biject_to(base).inv(guess[gaps]), posinf=0, neginf=0)
    spread = 1.0
    if base == constraints.real:
        changes = np.diff(
            guess.reshape(-1, math.prod(position_shape(d)), math.prod(d.step_shape)), axis=1
        )
        sds = np.ma.masked_invalid(changes).std((0, 1)).filled(0).reshape(d.step_shape)
        spread = np.broadcast_to(np.where(sds > 0, sds, 1), gaps.shape)[gaps]
    return _Near(base, centre, jnp.asarray(spread))


class Gaps(dist.Distribution):
    """The flat density of the gaps, which the observed site then scores.

    Its draws are imputations, for prior predictions and starting values. A partly missing vector
    step is then drawn as if it were wholly missing.
    """

    pytree_data_fields = ("series", "guess", "gaps", "_support", "cutoff")

    def __init__(
        self, series: AutoregressiveDistribution, guess: np.ndarray, gaps: np.ndarray
    ) -> None:
        self.series, self.guess, self.gaps = series, guess, gaps
        self._support = constraints.independent(_support_of_gaps(series, guess, gaps), 1)
        self.cutoff: Array | None = None
        super().__init__((), (int(gaps.sum()),), validate_args=False)

    def scored_before(self, cutoff: Array) -> "Gaps":
        """If the series is scored only before `cutoff`, later gaps need a density of their own."""
        gaps = copy.copy(self)
        gaps.cutoff = cutoff
        return gaps

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        if self.cutoff is None:
            return jnp.zeros(jnp.shape(value)[:-1])
        transform = biject_to(self._support.base_constraint)
        free = transform.inv(value)
        log_probs = dist.Normal().log_prob(free) - transform.log_abs_det_jacobian(free, value)
        positions = position_shape(self.series)
        where = self.gaps.nonzero()[-self.series.event_dim :][: len(positions)]
        is_later = np.ravel_multi_index(where, positions) >= self.cutoff
        return jnp.where(is_later, log_probs, 0).sum(-1)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        observed = ~self.gaps.any(tuple(range(-len(self.series.step_shape), 0)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*particles collapsed")  # a rough start will do
            draws = self.series.impute(key, self.guess, observed, math.prod(sample_shape)).draws
        return draws[..., self.gaps].reshape(self.shape(sample_shape))
