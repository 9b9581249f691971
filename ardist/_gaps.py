"""Missing values as latent variables."""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Shaped
from numpyro.distributions import biject_to, constraints, transforms

from ._arguments import as_value, counted_positions
from ._arrays import is_concrete
from ._distribution import AutoregressiveDistribution, require_distribution
from ._imputation import impute
from ._sites import GAPS


def observe(name: str, d: AutoregressiveDistribution, y: Any) -> Shaped[Array, "..."]:
    """Like `numpyro.sample(name, d, obs=y)`, but each NaN in `y` becomes a latent value.

    The gaps form the site `name + "_missing"`: one vector, in the row-major order of `y`. Their
    only density is that of `d`, so the posterior is exact. Padding is never latent.

    Args:
        name: The name of the observed site.
        d: A distribution with a continuous head.
        y: `(..., *event_shape)`, not traced: NumPy, pandas or xarray data. None samples `d`.

    Returns:
        `y` with its gaps filled.
    """
    require_distribution("d", d)
    if y is None:
        return numpyro.sample(name, d)
    y, layout = as_value("y", y, d._events), d._events.layout
    counted = counted_positions(d._events, d.order)
    if counted is None or not is_concrete(y):
        raise TypeError(
            "`observe` must see where the gaps are, but `y`, `lengths` or `order` is traced. Keep "
            "them NumPy arrays, since slicing a JAX array in a model traces it, and do not use "
            "subsampling or `jit_model_args`."
        )
    steps = np.arange(layout.steps) if d.order is None else np.argsort(d.order)
    step_axes = (..., *[None] * len(layout.step_shape))
    values, counted, steps = np.broadcast_arrays(
        np.asarray(y), counted[step_axes], steps.reshape(layout.position_shape)[step_axes]
    )
    gaps = np.isnan(values) & counted
    if not gaps.any():
        return numpyro.sample(name, d, obs=y)
    if layout.is_discrete:
        raise ValueError(
            f"`y` holds {gaps.sum()} NaN, but NUTS cannot sample a gap in discrete data. Fill gaps "
            "with `d.impute`, or split the series at them and use `lengths=`."
        )
    guess = _interpolate(np.where(counted, values, np.nan), layout.steps, layout.step_shape)
    prior = Gaps(d, np.where(gaps, guess, values).astype(layout.dtype), gaps, steps[gaps])
    missing = numpyro.sample(f"{name}_missing", prior, infer={"block_plates": _EveryPlate()})
    if jnp.shape(missing) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(missing)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled = jnp.asarray(np.where(gaps, 0, values), layout.dtype).at[gaps.nonzero()].set(missing)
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

    def __call__(self, x: Any) -> Any:
        return self.base(x)

    def feasible_like(self, prototype: Any) -> Any:
        return self.base.feasible_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.base, self.centre, self.spread), (("base", "centre", "spread"), {})


@biject_to.register(_Near)
def _from_unconstrained(near: _Near) -> transforms.Transform:
    affine = transforms.AffineTransform(near.centre, near.spread)
    return transforms.ComposeTransform([affine, biject_to(near.base)])


def _support_of_gaps(d: AutoregressiveDistribution, guess: np.ndarray, gaps: np.ndarray) -> _Near:
    base = getattr(d._step_support, "base_constraint", d._step_support)
    if base.event_dim or type(base) not in biject_to._registry:
        raise NotImplementedError(
            f"`observe` needs a support that bounds each number alone, but the head's is {base}. "
            "Use `d.impute`."
        )
    base = jax.tree.map(lambda bound: jnp.broadcast_to(bound, gaps.shape)[gaps], base)
    centre = jnp.nan_to_num(biject_to(base).inv(guess[gaps]), posinf=0, neginf=0)
    spread = 1.0
    if base == constraints.real:
        layout = d._events.layout
        changes = np.diff(guess.reshape(-1, layout.steps, math.prod(layout.step_shape)), axis=1)
        sds = np.ma.masked_invalid(changes).std((0, 1)).filled(0).reshape(layout.step_shape)
        spread = np.broadcast_to(np.where(sds > 0, sds, 1), gaps.shape)[gaps]
    return _Near(base, centre, jnp.asarray(spread))


class Gaps(dist.Distribution):
    """The flat density of the gaps, which the observed site then scores.

    Its draws are imputations, for prior predictions and starting values. A partly missing vector
    step is then drawn as if it were wholly missing.
    """

    pytree_data_fields = ("series", "guess", "gaps", "steps", "_support", "cutoff")

    def __init__(
        self, series: AutoregressiveDistribution, guess: Any, gaps: np.ndarray, steps: np.ndarray
    ) -> None:
        self.series, self.guess, self.gaps, self.steps = series, guess, gaps, steps
        self._support = constraints.independent(_support_of_gaps(series, guess, gaps), 1)
        self.cutoff: Any = None
        super().__init__((), steps.shape, validate_args=False)

    def scored_before(self, cutoff: Array) -> "Gaps":
        """If the series is scored only before a step, later gaps need a density of their own."""
        gaps = copy.copy(self)
        gaps.cutoff = cutoff
        return gaps

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if self.cutoff is None:
            return jnp.zeros(jnp.shape(value)[:-1])
        transform = biject_to(self._support.base_constraint)
        free = transform.inv(value)
        log_probs = dist.Normal().log_prob(free) - transform.log_abs_det_jacobian(free, value)
        return jnp.where(self.steps >= self.cutoff, log_probs, 0).sum(-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        events = self.series._events
        observed = ~self.gaps.any(tuple(range(-len(events.layout.step_shape), 0)))
        draws = impute(events, key, self.guess, observed, math.prod(sample_shape), warn=False).draws
        return draws[..., self.gaps].reshape(self.shape(sample_shape))
