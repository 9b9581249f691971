"""Missing values as latent variables."""

import copy
import math
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray, Shaped
from numpyro.distributions import biject_to, constraints, transforms

from .._base.arrays import Shape, is_concrete
from .._base.containers import Data
from .._base.private_names import has_unconstrained_form
from .._base.supports import integers
from .._distribution import AutoregressiveDistribution, require_distribution
from .._distribution.access import as_events, position_shape, step_count, takes_gaps, with_gaps
from .sites import GAPS, times_of


def observe(name: str, d: AutoregressiveDistribution, y: Data | None) -> Shaped[Array, "..."]:
    """Like `numpyro.sample(name, d, obs=y)`, but each NaN in `y` is a gap.

    A filter under its own head integrates the gaps out, and so does `AnyOrder`. For any other
    distribution they become the latent site `name + "_missing"`: one vector, in the row-major order
    of `y`. Their only density is that of `d`, so the posterior is exact. Padding is never latent.

    Args:
        name: The name of the observed site.
        d: The distribution. If its head is discrete, latent gaps need the kernel `GapGibbs`.
        y: `(..., *event_shape)`; for latent gaps, not traced. None samples `d`.

    Returns:
        `y`, with any latent gaps filled.
    """
    require_distribution("d", d)
    if y is None:
        return numpyro.sample(name, d)
    infer = times_of(d, y)
    y = as_events("y", d, y, may_have_gaps=True)
    if takes_gaps(d):
        return numpyro.sample(name, with_gaps("y", d, y), obs=y, infer=infer)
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
        return numpyro.sample(name, d, obs=y, infer=infer)
    known = np.where(counted, values, np.nan)
    guess = _interpolate(known, step_count(d), d.step_shape, d.is_discrete)
    guess = np.where(gaps, guess, np.where(counted, values, guess) if d.is_discrete else values)
    if d.is_discrete:
        as_events("y", d, guess)  # which refuses a fraction, before it is rounded below
    prior = (DiscreteGaps if d.is_discrete else Gaps)(d, guess.astype(d.dtype), gaps)
    missing = numpyro.sample(f"{name}_missing", prior, infer={"block_plates": _EveryPlate()})
    if jnp.shape(missing) != prior.event_shape:
        raise ValueError(
            f"'{name}_missing' must have shape {prior.event_shape}, one entry for each gap, but "
            f"has {jnp.shape(missing)}. Use the data that was fitted, and no per-series `mask`."
        )
    filled = prior.filled(missing)
    if not d.is_discrete and any(map(eqx.is_array, jax.tree.leaves(d.support.base_constraint))):
        # These bounds may be latent. NumPyro would not see that, and would map every draw through
        # the first ones, unless a deterministic site makes it run the model again.
        numpyro.deterministic(f"{name}_filled", filled)
    return numpyro.sample(name, d, obs=filled, infer=infer | {GAPS: gaps})


class _EveryPlate:
    """The gaps of all series share one vector, which no plate may expand."""

    def __contains__(self, name: str) -> bool:
        return True


def _interpolate(
    values: np.ndarray, steps: int, step_shape: Shape, is_discrete: bool
) -> np.ndarray:
    """Straight lines through the gaps of each series and component, or else the nearest values."""
    columns = values.reshape(-1, steps, math.prod(step_shape)).swapaxes(1, 2).copy()
    for column in (column for series in columns for column in series):
        known = np.flatnonzero(np.isfinite(column))
        if not known.size:
            column[:] = 0
        elif is_discrete:
            column[:] = column[
                known[np.interp(np.arange(steps), known, range(len(known))).round().astype(int)]
            ]
        else:
            column[:] = np.interp(np.arange(steps), known, column[known])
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
        changes = np.diff(guess.reshape(-1, step_count(d), math.prod(d.step_shape)), axis=1)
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
        self._support = constraints.independent(self._entry_support(), 1)
        self.cutoff: Array | None = None
        super().__init__((), (int(gaps.sum()),), validate_args=False)

    def _entry_support(self) -> constraints.Constraint:
        return _support_of_gaps(self.series, self.guess, self.gaps)

    def filled(self, values: Array) -> Array:
        """The data, with these values in its gaps."""
        return jnp.asarray(self.guess).at[self.gaps.nonzero()].set(values)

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


class DiscreteGaps(Gaps):
    """Those that `GapGibbs` updates."""

    def _entry_support(self) -> constraints.Constraint:
        return integers

    def _needs_its_kernel(self) -> ValueError:
        return ValueError(
            f"`y` holds {self.event_shape[0]} NaN, but NUTS alone cannot sample a gap in discrete "
            "data. Fill gaps with `d.impute`, or sample them with `ardist.GapGibbs(NUTS(model))`."
        )

    @property
    def has_enumerate_support(self) -> bool:
        # Any other kernel or guide asks this of a discrete site, and could not say what to do.
        raise self._needs_its_kernel()

    def mask(self, mask: Data) -> "DiscreteGaps":
        return self  # Its density is flat already, and NumPyro's wrapper would ask the above.

    def scored_before(self, cutoff: Array) -> "Gaps":
        return self  # A later gap may wander: nothing reads it, and it does not slow NUTS.

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        if key is None:
            raise self._needs_its_kernel()
        return super().sample(key, sample_shape)
