"""Defines the distribution of the site `<name>_missing`, which makes missing values latent."""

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
from ..heads._cells import table_scales_of
from .censoring import Censoring
from .sites import Site


def gaps_of(
    d: AutoregressiveDistribution, y: Array, censoring: Censoring | None, force_latent: bool
) -> Gaps | None:
    """Returns the distribution of the latent entries of `y`, or None if `y` has none.

    The latent entries are the censored values, and the gaps that `d` does not integrate out. With
    `force_latent`, the gaps are latent even if `d` could integrate them out.
    """
    if integrates_gaps(events_of(d)) and censoring is None and not force_latent:
        return None
    exists = events_of(d).exists
    if not is_concrete(y, exists, censoring):
        raise TypeError(
            "`observe` must see where the gaps are, but `y`, `lengths` or a bound is traced. Keep "
            "them NumPy arrays, since slicing a JAX array in a model traces it, and do not use "
            "subsampling or `jit_model_args`."
        )
    values, exists = np.broadcast_arrays(np.asarray(y), exists)
    is_gap = np.isnan(values) & exists
    if censoring is not None:
        values = np.where(censoring.side == 0, values, censoring.bound)
    elif not is_gap.any():
        return None
    side = np.zeros(is_gap.shape, int) if censoring is None else censoring.side
    is_latent = is_gap | (side != 0)
    known_values = np.where(exists, values, np.nan)
    refuse_unscored_gaps("y", is_gap.any(layout_of(d).step_axes), events_of(d))
    _refuse_unscored_censoring(side != 0, d)
    is_discrete = _has_discrete_latent_entries(d, is_latent)
    if (column_scales := table_scales_of(d.head)) is None:
        guess = interpolated(known_values, layout_of(d).steps, d.step_shape, is_discrete)
    else:
        guess = _column_medians(known_values, column_scales)
    guess = np.where(is_gap | (~exists & is_discrete), guess, values)
    if d.is_discrete:  # A fraction must be refused here, before the cast below hides it.
        checked_data(d, "y", as_array("y", guess))
    gaps_class = DiscreteGaps if is_discrete else Gaps
    return gaps_class(d, guess.astype(d.dtype), is_latent, side)


def _has_discrete_latent_entries(d: AutoregressiveDistribution, is_latent: np.ndarray) -> bool:
    """Returns True if the latent entries are all discrete, and False if they are all continuous.

    No kernel can sample any other mix of entries at one site, so that raises an error.
    """
    if d.is_discrete or not layout_of(d).has_masses:
        return d.is_discrete
    schema = labels_of(d).schema
    if schema is not None:
        names = schema.names
        kinds = [column.kind for column in schema.columns]
        is_discrete = np.isin(kinds, ["class", "integer"])
        has_masses = is_discrete | np.isin(kinds, ["nonnegative"])
    elif isinstance(support := before_transform(d.support), ByEntry):
        names = labels_of(d).names.get("columns") or tuple(map(str, support.index))
        is_discrete = np.array([member.is_discrete for member in support.members])
        has_masses = np.array(list(map(has_any_mass, support.members)))
    else:
        raise NotImplementedError(
            "`observe` cannot make a gap latent under a head that gives some values a mass and "
            "others a density. Use `d.impute`, or for a table, `ardist.tabular`."
        )
    has_gaps = is_latent.reshape(-1, len(names)).any(0)
    if is_discrete[has_gaps].all():
        return True
    if not has_masses[has_gaps].any():
        return False
    advice = "" if schema is None else " For a table, `kinds=` can make a column of numbers 'real'."
    raise NotImplementedError(
        f"The gaps in the columns {np.array(names)[has_gaps & has_masses].tolist()} cannot be "
        "latent: the gaps of one site must be all real, with no mass at 0, or else all classes and "
        f"integers. You can fill some of the gaps first, with `d.impute`.{advice}"
    )


def _column_medians(values: np.ndarray, column_scales: Rows) -> np.ndarray:
    """Returns the middle value of each column of a table, as a guess for the column's gaps.

    Interpolation would not do, since a cell's neighbours in its row say nothing about its value.
    """
    medians = []
    for column, scale in zip(values.reshape(-1, values.shape[-1]).T, column_scales):
        sorted_values = np.sort(column[np.isfinite(column)])
        if sorted_values.size:
            medians.append(sorted_values[len(sorted_values) // 2])
        else:
            with jax.ensure_compile_time_eval():
                medians.append(Scale(*scale).value(jnp.zeros(())))
    return np.array(medians)


def guessed_gaps(site: Site) -> np.ndarray | None:
    """A `substitute_fn` that gives a site of gaps plausible values, without drawing any."""
    fn = site.get("fn")
    return fn.guess[fn.gaps] if isinstance(fn, Gaps) else None


def initial_discrete_gaps(site: Site) -> Array | None:
    """A `substitute_fn` that starts discrete gaps, which NumPyro's strategies would just sample."""
    if isinstance(site.get("fn"), DiscreteGaps) and site["value"] is None:
        return site["fn"].start(site["kwargs"]["rng_key"])
    return None


def _refuse_unscored_censoring(is_censored: np.ndarray, d: AutoregressiveDistribution) -> None:
    """Raises if a step that is not scored is censored, since its true value has no density."""
    events = events_of(d)
    if not is_concrete(events.scored):
        return
    indices = np.argwhere(is_censored.any(events.layout.step_axes) & ~events.scored_mask)
    if indices.size:
        raise ValueError(
            f"`y` is censored at {tuple(indices[0].tolist())}, where `scored` is false. Score that "
            "step, or give it NaN as its bound, so that later steps read the recorded value."
        )


def has_latent_bounds(d: AutoregressiveDistribution) -> bool:
    """Returns True if the bounds of the support of `d` may depend on latent values."""
    is_table = (
        table_scales_of(d.head) is not None and d.transform is None
    )  # A table's bounds are fixed.
    return not (d.is_discrete or is_table) and has_array_bounds(d.support.base_constraint)


def interpolated(
    values: np.ndarray, steps: int, step_shape: Shape, is_discrete: bool
) -> np.ndarray:
    """Fills the gaps of each series linearly, or with the nearest values if they are discrete."""
    columns = values.reshape(-1, steps, math.prod(step_shape)).swapaxes(1, 2).copy()
    for series in columns:
        for column in series:
            known_steps = np.flatnonzero(np.isfinite(column))
            if not known_steps.size:
                column[:] = 0
            elif is_discrete:
                nearest = np.interp(np.arange(steps), known_steps, range(len(known_steps)))
                column[:] = column[known_steps[nearest.round().astype(int)]]
            else:
                column[:] = np.interp(np.arange(steps), known_steps, column[known_steps])
    return columns.swapaxes(1, 2).reshape(values.shape)


class _Free(transforms.Transform):
    """Maps an unconstrained `u` to `centre + spread * u`.

    Where `side` is 1 or -1, `side * softplus(u)` takes the place of `u`. That keeps a censored
    value above or below its bound, which is its `centre`.
    """

    def __init__(self, centre: Array, spread: Array, side: Array) -> None:
        self.centre, self.spread, self.side = centre, spread, side

    def __call__(self, u: Array) -> Array:
        return self.centre + self.spread * jnp.where(self.side == 0, u, self.side * softplus(u))

    def _inverse(self, y: Array) -> Array:
        z = (y - self.centre) / self.spread
        excess = jnp.maximum(jnp.where(self.side == 0, 1, self.side * z), 1e-6)
        return jnp.where(self.side == 0, z, excess + jnp.log(-jnp.expm1(-excess)))

    def log_abs_det_jacobian(self, u: Array, y: Array, intermediates: None = None) -> Array:
        return jnp.log(self.spread) - jnp.where(self.side == 0, 0, softplus(-u))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.centre, self.spread, self.side), (("centre", "spread", "side"), {})


class _CentredConstraint(constraints.Constraint):
    """The constraint `base`, with an unconstrained form that `free` centres on a guess.

    NumPyro starts every latent value within 2 of 0 in the unconstrained form, whatever the units of
    the data. The centring puts that start near the data.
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
def _from_unconstrained(constraint: _CentredConstraint) -> transforms.Transform:
    return transforms.ComposeTransform([constraint.free, biject_to(constraint.base)])


def _support_of_gaps(
    d: AutoregressiveDistribution, guess: np.ndarray, is_gap: np.ndarray, side: np.ndarray
) -> _CentredConstraint:
    """Returns the support of `d` at each gap, centred on `guess` and scaled to the data."""
    base = without_masses(d.support.base_constraint)
    if base.event_dim or not has_unconstrained_form(base):
        raise NotImplementedError(
            "For latent gaps, `observe` needs a support that bounds each number alone, but the "
            f"head's support is {base}. Use `d.impute`."
        )
    base = jax.tree.map(lambda bound: jnp.broadcast_to(bound, is_gap.shape)[is_gap], base)
    centre = jnp.nan_to_num(biject_to(base).inv(guess[is_gap]), posinf=0, neginf=0)
    spread: Array | float = 1.0
    if constraints.real in members_of(base) and table_scales_of(d.head) is None:
        # An unbounded entry is in the data's units, so its spread is that of the series' changes.
        is_unbounded = of_member(base, lambda member: member is constraints.real)
        changes = np.diff(guess.reshape(-1, layout_of(d).steps, math.prod(d.step_shape)), axis=1)
        stds = np.ma.masked_invalid(changes).std((0, 1)).filled(0).reshape(d.step_shape)
        gap_stds = np.broadcast_to(np.where(stds > 0, stds, 1), is_gap.shape)[is_gap]
        spread = jnp.where(is_unbounded, gap_stds, 1)
    # Where the bijection decreases, a censored value is on the other side in unconstrained space.
    slope_sign = jnp.sign(jax.jvp(biject_to(base), (centre,), (jnp.ones_like(centre),))[1])
    return _CentredConstraint(base, _Free(centre, jnp.asarray(spread), side[is_gap] * slope_sign))


class Gaps(dist.Distribution):
    """The distribution of the latent entries of an observed series, as one vector.

    Its density is flat, because the observed site scores the filled series. Its draws are
    imputations, for `Predictive`.

    Attributes:
        series: The distribution of the observed series.
        guess: The data, with a plausible value at each gap and the bound at each censored value.
        gaps: A mask of the latent entries, in the shape of the data.
        side: The `Censoring.side` of each entry of the data, which is 0 unless it is censored.
        cutoff: How many steps of each series the observed site scores, or None if it scores all.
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
        """Returns the data, with `values` in the gaps."""
        return jnp.asarray(self.guess).at[self.gaps.nonzero()].set(values)

    def respects_bounds(self, values: Array) -> Array:
        """Returns False for each censored entry of `values` on the wrong side of its bound."""
        return self.side[self.gaps] * (values - self.guess[self.gaps]) >= 0

    def scored_before(self, cutoff: Array) -> Gaps:
        """Returns the distribution for a series that is scored only before the step `cutoff`.

        The series then gives the later gaps no density, which would leave the posterior improper.
        So `log_prob` makes them standard normal in their unconstrained form.
        """
        prior = copy.copy(self)
        prior.cutoff = cutoff
        return prior

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        if self.cutoff is None:
            return jnp.zeros(jnp.shape(value)[:-1])
        transform = biject_to(self._support.base_constraint)
        u = transform.inv(value)
        log_probs = dist.Normal().log_prob(u) - transform.log_abs_det_jacobian(u, value)
        position_shape = layout_of(self.series).position_shape
        batch_rank = self.gaps.ndim - self.series.event_dim
        indices = self.gaps.nonzero()
        cutoffs = jnp.broadcast_to(self.cutoff, self.gaps.shape[:batch_rank])[indices[:batch_rank]]
        position_indices = indices[batch_rank:][: len(position_shape)]
        is_after_cutoff = np.ravel_multi_index(position_indices, position_shape) >= cutoffs
        return jnp.where(is_after_cutoff, log_probs, 0).sum(-1)

    def _impute(self, key: PRNGKeyArray, sample_shape: Shape) -> tuple[Array, Array]:
        """Returns draws of the gaps, and a mask of the gaps whose draws are reliable."""
        draws, is_reliable = draws_of_latent_entries(
            events_of(self.series), key, self.guess, self.gaps, self.side, math.prod(sample_shape)
        )
        is_reliable = is_reliable[(..., *[None] * self.series.event_dim)]
        is_gap_reliable = jnp.broadcast_to(is_reliable, self.gaps.shape)[self.gaps]
        return draws[..., self.gaps].reshape(self.shape(sample_shape)), is_gap_reliable

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """Imputes the gaps. A series whose data are too unlikely gets NaN, or -1 for integers."""
        draws, is_reliable = self._impute(key, sample_shape)
        return jnp.where(is_reliable, draws, jnp.nan if is_float(draws) else -1)

    def start(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """Returns values from which a chain can start, whatever the parameters are."""
        guess = biject_to(self._support)(jnp.zeros(self.event_shape))
        return jnp.broadcast_to(guess, self.shape(sample_shape))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only `numpyro.sample` asks for intermediates, so any other caller is one of NumPyro's
        # starting strategies.
        if kwargs.get("sample_intermediates"):
            return super().__call__(*args, **kwargs)
        return self.start(kwargs["rng_key"], kwargs.get("sample_shape") or ())


class DiscreteGaps(Gaps):
    """The distribution of the gaps in discrete data, which `GapGibbs` updates."""

    def _entry_support(self) -> constraints.Constraint:
        return integers

    def start(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        """Starts from an imputation, because the guess may have no mass.

        Even an unreliable imputation will do, since a start needs only one surviving particle.
        """
        draws, _ = self._impute(key, sample_shape)
        return jnp.where(self.respects_bounds(draws), draws, self.guess[self.gaps])

    def _wrong_kernel_error(self) -> ValueError:
        return ValueError(
            f"`y` holds {self.event_shape[0]} NaN or censored values, but NUTS alone cannot sample "
            "a gap in discrete data. Fill gaps with `d.impute`, or sample them with "
            "`ardist.GapGibbs(NUTS(model))`."
        )

    @property
    def has_enumerate_support(self) -> bool:
        # Every other kernel or guide reads this property of a discrete site. NumPyro's error would
        # not tell the user what to do.
        raise self._wrong_kernel_error()

    def mask(self, mask: Data) -> DiscreteGaps:
        # The density is flat already, and NumPyro's wrapper would read `has_enumerate_support`.
        return self

    def scored_before(self, cutoff: Array) -> Gaps:
        return self  # A later gap needs no density: nothing reads it, and NUTS does not move it.

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        if key is None:
            raise self._wrong_kernel_error()
        return super().sample(key, sample_shape)
