"""Missing values as latent variables."""

from __future__ import annotations

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import softplus
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import biject_to, constraints, transforms

from .._core.gaps import integrates_gaps
from .._core.validation import refuse_unscored_gaps
from .._data.containers import Data, as_array
from .._sampling.imputation import draws_of_latent_entries
from .._util.arrays import Shape, is_concrete, is_float
from .._util.columns import Rows, Scale
from .._util.compat import (
    has_array_bounds,
    has_unconstrained_form,
    independent_support,
)
from .._util.supports import (
    ByEntry,
    before_transform,
    has_any_mass,
    integers,
    members_of,
    of_member,
    without_masses,
)
from ..distribution import AutoregressiveDistribution, checked_data, events_of, labels_of, layout_of
from ..heads._cells import scales_in
from .censoring import Censoring
from .sites import Site


def gaps_of(
    d: AutoregressiveDistribution, y: Array, censoring: Censoring | None, are_latent: bool
) -> Gaps | None:
    """The distribution of the latent entries of `y`: censored ones, and gaps that are not left out.

    `are_latent` asks for those that `d` could integrate out too.
    """
    if integrates_gaps(events_of(d)) and censoring is None and not are_latent:
        return None
    if not is_concrete(y, exists := events_of(d).exists, censoring):
        raise TypeError(
            "`observe` must see where the gaps are, but `y`, `lengths` or a bound is traced. Keep "
            "them NumPy arrays, since slicing a JAX array in a model traces it, and do not use "
            "subsampling or `jit_model_args`."
        )
    values, exists = np.broadcast_arrays(np.asarray(y), exists)
    gaps = np.isnan(values) & exists
    if censoring is not None:
        values = np.where(censoring.side == 0, values, censoring.bound)
    elif not gaps.any():
        return None
    side = np.zeros(gaps.shape, int) if censoring is None else censoring.side
    is_latent, known = gaps | (side != 0), np.where(exists, values, np.nan)
    refuse_unscored_gaps("y", is_latent.any(layout_of(d).step_axes), events_of(d))
    is_discrete = _are_discrete(d, is_latent)
    if (scales := scales_in(d.head)) is None:
        guess = interpolated(known, layout_of(d).steps, d.step_shape, is_discrete)
    else:
        guess = _typical_cells(known, scales)
    guess = np.where(gaps | (~exists & is_discrete), guess, values)
    if d.is_discrete:  # A fraction is refused here, before it is rounded below.
        checked_data(d, "y", as_array("y", guess))
    return (DiscreteGaps if is_discrete else Gaps)(d, guess.astype(d.dtype), is_latent, side)


def _are_discrete(d: AutoregressiveDistribution, is_latent: np.ndarray) -> bool:
    """Whether the latent entries are. It raises unless they are of one kind, and can be sampled."""
    layout, schema = layout_of(d), labels_of(d).schema
    if d.is_discrete or not layout.has_masses:
        return d.is_discrete
    if schema is not None:
        names, kinds = schema.names, [column.kind for column in schema.columns]
        is_whole = np.isin(kinds, ["class", "integer"])
        has_masses = is_whole | np.isin(kinds, ["nonnegative"])
    elif isinstance(support := before_transform(d.support), ByEntry):
        names = labels_of(d).names.get("columns") or tuple(map(str, support.index))
        is_whole = np.array([member.is_discrete for member in support.members])
        has_masses = np.array(list(map(has_any_mass, support.members)))
    else:
        raise NotImplementedError(
            "`observe` cannot make a gap latent under a head that gives some values a mass and "
            "others a density. Use `d.impute`, or for a table, `ardist.tabular`."
        )
    has_gaps = is_latent.reshape(-1, len(names)).any(0)
    if is_whole[has_gaps].all() or not has_masses[has_gaps].any():
        return bool(is_whole[has_gaps].all())
    fix = " For a table, `kinds=` can make a column of numbers 'real'." * (schema is not None)
    raise NotImplementedError(
        f"The gaps in the columns {np.array(names)[has_gaps & has_masses].tolist()} cannot be "
        "latent: the gaps of one site must be all real, with no mass at 0, or else all classes and "
        f"integers.{fix} Or fill some of them first, with `d.impute`."
    )


def _typical_cells(values: np.ndarray, scales: Rows) -> np.ndarray:
    """For each column of a table, its middle value. Its neighbours in the row say nothing of it."""
    typical = []
    for column, scale in zip(values.reshape(-1, values.shape[-1]).T, scales):
        known = np.sort(column[np.isfinite(column)])
        with jax.ensure_compile_time_eval():
            typical.append(
                known[len(known) // 2] if known.size else Scale(*scale).value(jnp.zeros(()))
            )
    return np.array(typical)


def guessed_gaps(site: Site) -> np.ndarray | None:
    """For `substitute`: plausible values for a site of gaps, which cost no draws."""
    fn = site.get("fn")
    return fn.guess[fn.gaps] if isinstance(fn, Gaps) else None


def started_gaps(site: Site) -> Array | None:
    """For `substitute`: a start for discrete gaps, which NumPyro's strategies leave to a draw."""
    is_due = isinstance(site.get("fn"), DiscreteGaps) and site["value"] is None
    return site["fn"].start(site["kwargs"]["rng_key"]) if is_due else None


def has_latent_bounds(d: AutoregressiveDistribution) -> bool:
    is_table = scales_in(d.head) is not None and d.transform is None  # whose bounds are fixed
    return not (d.is_discrete or is_table) and has_array_bounds(d.support.base_constraint)


def interpolated(
    values: np.ndarray, steps: int, step_shape: Shape, is_discrete: bool
) -> np.ndarray:
    """Fills the gaps of each series linearly, or for discrete data with the nearest values."""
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


class _Free(transforms.Transform):
    """`centre + spread * u`. Where `side` is 1 or -1, it stays above or below `centre`."""

    def __init__(self, centre: Array, spread: Array, side: Array) -> None:
        self.centre, self.spread, self.side = centre, spread, side

    def __call__(self, u: Array) -> Array:
        return self.centre + self.spread * jnp.where(self.side == 0, u, self.side * softplus(u))

    def _inverse(self, y: Array) -> Array:
        z = (y - self.centre) / self.spread
        beyond = jnp.maximum(jnp.where(self.side == 0, 1, self.side * z), 1e-6)
        return jnp.where(self.side == 0, z, beyond + jnp.log(-jnp.expm1(-beyond)))

    def log_abs_det_jacobian(self, u: Array, y: Array, intermediates: None = None) -> Array:
        return jnp.log(self.spread) - jnp.where(self.side == 0, 0, softplus(-u))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.centre, self.spread, self.side), (("centre", "spread", "side"), {})


class _CentredConstraint(constraints.Constraint):
    """The constraint `base`, whose unconstrained form is centred on a guess.

    NumPyro starts every latent within 2 of 0 in that form, whatever the units of the data.
    """

    def __init__(self, base: constraints.Constraint, free: _Free) -> None:
        self.base, self.free = base, free

    def __call__(self, x: Array) -> Array:
        return self.base(x)

    def feasible_like(self, prototype: Array) -> Array:
        return self.base.feasible_like(prototype)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.free), (("base", "free"), {})


@biject_to.register(_CentredConstraint)
def _from_unconstrained(centred: _CentredConstraint) -> transforms.Transform:
    return transforms.ComposeTransform([centred.free, biject_to(centred.base)])


def _support_of_gaps(
    d: AutoregressiveDistribution, guess: np.ndarray, gaps: np.ndarray, side: np.ndarray
) -> _CentredConstraint:
    base = without_masses(d.support.base_constraint)
    if base.event_dim or not has_unconstrained_form(base):
        raise NotImplementedError(
            f"`observe` needs a support that bounds each number alone, but the head's is {base}. "
            "Use `d.impute`."
        )
    base = jax.tree.map(lambda bound: jnp.broadcast_to(bound, gaps.shape)[gaps], base)
    centre = jnp.nan_to_num(biject_to(base).inv(guess[gaps]), posinf=0, neginf=0)
    spread: Any = 1.0
    if constraints.real in members_of(base) and scales_in(d.head) is None:
        is_plain = of_member(base, lambda member: member is constraints.real)
        changes = np.diff(guess.reshape(-1, layout_of(d).steps, math.prod(d.step_shape)), axis=1)
        sds = np.ma.masked_invalid(changes).std((0, 1)).filled(0).reshape(d.step_shape)
        spread = jnp.where(
            is_plain, np.broadcast_to(np.where(sds > 0, sds, 1), gaps.shape)[gaps], 1
        )
    rises = jnp.sign(jax.jvp(biject_to(base), (centre,), (jnp.ones_like(centre),))[1])
    return _CentredConstraint(base, _Free(centre, jnp.asarray(spread), side[gaps] * rises))


class Gaps(dist.Distribution):
    """The flat density of the gaps, which the observed site then scores.

    Its draws are imputations, for `Predictive`. Where `side` is not 0 the value is censored, and
    `guess` is its bound.
    """

    pytree_data_fields = ("series", "guess", "gaps", "side", "_support", "cutoff")

    def __init__(
        self,
        series: AutoregressiveDistribution,
        guess: np.ndarray,
        gaps: np.ndarray,
        side: np.ndarray,
    ) -> None:
        self.series, self.guess, self.gaps, self.side = series, guess, gaps, side
        self._support = independent_support(self._entry_support(), 1, has_latent_bounds(series))
        self.cutoff: Array | None = None
        super().__init__((), (int(gaps.sum()),), validate_args=False)

    def _entry_support(self) -> constraints.Constraint:
        return _support_of_gaps(self.series, self.guess, self.gaps, self.side)

    def filled(self, values: Array) -> Array:
        """The data, with these values in its gaps."""
        return jnp.asarray(self.guess).at[self.gaps.nonzero()].set(values)

    def respects_bounds(self, values: Array) -> Array:
        return self.side[self.gaps] * (values - self.guess[self.gaps]) >= 0

    def scored_before(self, cutoff: Array) -> Gaps:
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
        positions = layout_of(self.series).position_shape
        rank, where = self.gaps.ndim - self.series.event_dim, self.gaps.nonzero()
        cutoffs = jnp.broadcast_to(self.cutoff, self.gaps.shape[:rank])[where[:rank]]
        is_later = np.ravel_multi_index(where[rank:][: len(positions)], positions) >= cutoffs
        return jnp.where(is_later, log_probs, 0).sum(-1)

    def _imputed(self, key: PRNGKeyArray, sample_shape: Shape) -> tuple[Array, Array]:
        """Draws of the gaps, and which of them are reliable."""
        draws, is_reliable = draws_of_latent_entries(
            events_of(self.series), key, self.guess, self.gaps, self.side, math.prod(sample_shape)
        )
        is_reliable = is_reliable[(..., *[None] * self.series.event_dim)]
        by_gap = jnp.broadcast_to(is_reliable, self.gaps.shape)[self.gaps]
        return draws[..., self.gaps].reshape(self.shape(sample_shape)), by_gap

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """NaN (for integers, -1) in a series whose data are too unlikely to impute its gaps."""
        draws, is_reliable = self._imputed(key, sample_shape)
        return jnp.where(is_reliable, draws, jnp.nan if is_float(draws) else -1)

    def start(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """Values from which a chain can start, whatever the parameters."""
        guess = biject_to(self._support)(jnp.zeros(self.event_shape))
        return jnp.broadcast_to(guess, self.shape(sample_shape))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only `numpyro.sample` asks for intermediates. NumPyro's starting strategies do not.
        if kwargs.get("sample_intermediates"):
            return super().__call__(*args, **kwargs)
        return self.start(kwargs["rng_key"], kwargs.get("sample_shape") or ())


class DiscreteGaps(Gaps):
    """The gaps in discrete data, which `GapGibbs` updates."""

    def _entry_support(self) -> constraints.Constraint:
        return integers

    def start(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """The guess may be impossible, and one particle that survives is enough."""
        draws = self._imputed(key, sample_shape)[0]
        return jnp.where(self.respects_bounds(draws), draws, self.guess[self.gaps])

    def _needs_its_kernel(self) -> ValueError:
        return ValueError(
            f"`y` holds {self.event_shape[0]} NaN or censored values, but NUTS alone cannot sample "
            "a gap in discrete data. Fill gaps with `d.impute`, or sample them with "
            "`ardist.GapGibbs(NUTS(model))`."
        )

    @property
    def has_enumerate_support(self) -> bool:
        # Any other kernel or guide asks this of a discrete site, and could not say what to do.
        raise self._needs_its_kernel()

    def mask(self, mask: Data) -> DiscreteGaps:
        return self  # Its density is flat already, and NumPyro's wrapper would ask the above.

    def scored_before(self, cutoff: Array) -> Gaps:
        return self  # A later gap needs no density: nothing reads it, and NUTS does not move it.

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        if key is None:
            raise self._needs_its_kernel()
        return super().sample(key, sample_shape)
