"""The chain rule for one series, with no batch axes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from .._base.arrays import is_float, per_row
from .._base.orders import moved_first
from .._base.overflow import despite_unused_overflow
from .._base.transforms import Rescaled
from ..heads._interface import AbstractHead, Position, squeeze_single_output
from ..networks._interface import AbstractNetwork, Inputs, rows_from
from .series import Series

N = TypeVar("N", bound=AbstractNetwork, covariant=True)
H = TypeVar("H", bound=AbstractHead, covariant=True)
# The log density of an event's steps, which are all in the support.
Density = Callable[["Event", Shaped[Array, "steps *step"]], Float[Array, ""]]


def _unless_after_invalid(valid: Bool[Array, " steps"], rows: Array) -> Array:
    """NaN (for integers, -1) at each step that follows an invalid value."""
    first_invalid = jnp.append(valid, False).argmin()
    is_known = per_row(jnp.arange(len(rows)) <= first_invalid, rows)
    return jnp.where(is_known, rows, jnp.nan if is_float(rows) else -1)


@dataclass(frozen=True, kw_only=True)
class Event(Series, Generic[N, H]):
    """A series, with the network and the head that model it."""

    network: N
    head: H
    is_clean: bool = False  # whether the counted values are known to be in the support
    as_ordered: "Event | None" = None  # this one before its gaps were moved last, if they were

    def with_gaps_last(self) -> "Event":
        """A network that serves every order integrates gaps out by stopping before them."""
        if self.observed is None or not self.network.traits.reads_positions:
            return self
        order = moved_first(self.to_stored(self.counted).ravel(), self.order)
        return replace(self, order=order, as_ordered=self)

    def conditions(self) -> list[Bool[Array, ""]]:
        valid = super().conditions()
        required = self.network.required_order(len(self.history), self.steps)
        if required is not None and self.order is not None:
            valid.append(jnp.all(self.order == jnp.array(required)))
        takes_steps = self.network.traits.gaps == "steps" or self.as_ordered is not None
        if takes_steps and self.layout.step_shape:
            flags, axes = self.observed_rows(), self.layout.step_axes
            valid.append(jnp.all(flags.all(axes) == flags.any(axes)))
        return valid

    def inputs(self, drawing: bool = False) -> Inputs:
        inputs, traits = super().inputs(drawing), self.network.traits
        if traits.gaps is None:
            inputs.pop("observed", None)
        if traits.reads_positions:
            before = jnp.arange(len(self.history))
            inputs["positions"] = self.rows(before, self.first_row + self.positions)
        if traits.checks_prefix and self.prefix_lengths is not None:
            inputs["prefix_length"] = self.prefix_lengths  # type: ignore[assignment]
        return inputs

    def can_start(self) -> Bool[Array, ""]:
        rows = self.rows(self.history, self.filler())
        return self.network.can_start(rows, len(self.history), **self.inputs())

    def why_not(self) -> str:
        rows = self.rows(self.history, self.filler())
        return self.network.why_not(rows, len(self.history), **self.inputs())

    def blank_outputs(self) -> PyTree:
        zeros = lambda row: jnp.zeros((self.steps, *row.shape), row.dtype)  # noqa: E731
        return jax.tree.map(zeros, self.layout.outputs.tree)

    def outputs(self, x: Shaped[Array, "steps *step"], drawing: bool = False) -> PyTree:
        """The network's rows for the steps, from one parallel pass."""
        if self.steps == 0:
            return self.blank_outputs()
        inputs = self.inputs(drawing)
        return self.over_rows(lambda rows, first: rows_from(self.network, rows, first, inputs), x)

    def conditional(self, outputs: PyTree, position: Position) -> Distribution:
        return self.head(squeeze_single_output(outputs), position)

    def each_step(self, fn: Callable[..., PyTree], outputs: PyTree, *args: PyTree) -> PyTree:
        """`fn(conditional, *args)` at every step."""

        def one_step(row: PyTree, position: Position, *args: PyTree) -> PyTree:
            return fn(self.conditional(row, position), *args)

        return jax.vmap(one_step)(outputs, self.positions, *args)

    def each_support(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`fn(support, *args)` at every step, with a support that ignores the outputs."""
        if self.layout.support is not None:
            support = self.layout.support.tree
            return jax.vmap(lambda *args: fn(support, *args), axis_size=self.steps)(*args)
        return self.each_step(lambda d, *args: fn(d.support, *args), self.blank_outputs(), *args)

    def filler(self) -> Shaped[Array, "steps *step"]:
        """Harmless values for steps that are not known yet."""
        blank = jnp.zeros(self.layout.step_shape, self.layout.dtype)
        return self.each_support(lambda support: support.feasible_like(blank).astype(blank.dtype))

    def clean(self, x: Array) -> tuple[Shaped[Array, "steps *step"], Bool[Array, " steps"]]:
        """`x` as the network and the head may see it, and which of its steps are valid."""
        x = x.astype(jnp.promote_types(x.dtype, self.layout.dtype))
        if self.observed is not None:
            x = jnp.where(self.to_steps(self.observed), x, self.filler())
        x = self.unpadded(x)
        if self.is_clean:
            return x.astype(self.layout.dtype), jnp.ones(self.steps, bool)

        def contains(support: Constraint, value: Array) -> Array:
            if self.layout.is_discrete:
                return jnp.all(support(value)) & jnp.all(value.astype(self.layout.dtype) == value)
            return jnp.all(support(value))

        inside = self.each_support(contains, x)
        x = jnp.where(per_row(inside, x), x.astype(self.layout.dtype), self.filler())
        return x, inside | ~self.in_series

    def score(self, distribution: Distribution, value: Shaped[Array, "*step"]) -> Float[Array, ""]:
        log_prob = distribution.log_prob(value)
        if self.layout.support_moves:
            return jnp.where(distribution.support(value), log_prob, -jnp.inf)
        return log_prob

    def by_step(
        self, score: Callable[..., Array], x: Array, *args: Array
    ) -> Float[Array, " steps"]:
        """`score(conditional, value, *args)` at each step of a clean `x`; 0 where none counts."""
        return self.masked(self.each_step(score, self.unpadded(self.outputs(x)), x, *args))

    def scores(self, x: Array) -> Float[Array, " steps"]:
        """The terms of a clean `x`."""
        may_be_partial = self.layout.step_shape and self.network.traits.gaps == "entries"
        if self.observed is not None and may_be_partial:
            return self.by_step(self.head.marginal_log_prob, x, self.exists)
        return self.by_step(self.score, x)

    def shielded(self, fn: Callable[[Array], PyTree], x: Array) -> PyTree:
        """`fn(x)`, with a gradient that nothing in the padding can spoil."""
        if not self.is_padded or self.network.traits.stays_finite:
            return fn(x)
        # The padding replays the series, because a constant can be singular: think of the log of
        # a window's variance.
        x = x[jnp.arange(self.steps) % jnp.maximum(self.length, 1)]
        return despite_unused_overflow(lambda: fn(x))

    def terms(self, x: Array) -> Float[Array, " steps"]:
        """The chain rule's terms: -inf for an invalid value, and NaN for the steps after it."""
        x, valid = self.clean(x)
        terms = self.shielded(self.scores, x)
        terms = jnp.where(valid, self.masked(_unless_after_invalid(valid, terms)), -jnp.inf)
        return self.unless_invalid(terms)

    def sum_of_terms(self, x: Array) -> Float[Array, ""]:
        """The `Density` of any network under any head."""
        return self.scores(x).sum()

    def log_prob(self, value: Array, fused: Density | None, is_clean: bool) -> Float[Array, ""]:
        event = replace(self, is_clean=is_clean)
        x, valid = event.clean(self.read(value))
        density = fused if fused and self.steps else Event.sum_of_terms
        total = event.shielded(lambda x: density(event, x), x)
        total += jnp.sum(self.log_slopes(value))
        # An invalid value makes the whole result -inf. Choosing that here, and not in each term,
        # spares the gradient a pass over all the steps.
        return self.unless_invalid(jnp.where(is_clean or valid.all(), total, -jnp.inf))

    def step_log_probs(self, value: Array) -> Float[Array, "*positions"]:
        return self.to_stored(self.terms(self.read(value)) + self.log_slopes(value))

    def _outputs_given(self, x: Array, valid: Array) -> PyTree:
        if self.as_ordered is not None and self.network.traits.gaps is None:
            valid &= self.counted  # It would read the filler in a gap.
        return jax.tree.map(
            lambda rows: self.unless_invalid(_unless_after_invalid(valid, rows)),
            self.shielded(self.outputs, x),
        )

    def conditionals(self, value: Array) -> Distribution:
        """One step's distribution, with the positions' axes stacked on each of its arrays."""
        outputs = self._outputs_given(*self.clean(self.read(value)))
        if self.transform is None:
            return jax.tree.map(self.to_stored, self.each_step(lambda d: d, outputs))
        return jax.tree.map(self.to_stored, self.each_step(Rescaled, outputs, self.transforms()))

    def residuals(self, value: Array, key: PRNGKeyArray) -> Float[Array, "*positions"]:
        x, valid = self.clean(self.read(value))
        uniforms = jax.random.uniform(key, (self.steps,), minval=jnp.finfo(float).eps)
        found = self.each_step(self.head.residual, self._outputs_given(x, valid), x, uniforms)
        if self.transform is not None:  # One that falls swaps the tails.
            found *= jnp.sign(
                jax.jvp(lambda x: self.to_steps(self.written(x)), (x,), (x * 0 + 1,))[1]
            )
        return self.to_stored(jnp.where(self.counted & valid, found, jnp.nan))

    def in_hindsight(self, fn: Callable[..., PyTree], value: Array) -> PyTree:
        """`fn(rows, **inputs)`, where every result may depend on every value that exists."""
        x, valid = self.clean(self.read(value))
        inputs = self.inputs(drawing=True) | {"observed": self.observed_rows()}
        is_valid = valid.all() & (self.can_start() if self.network.traits.checks_prefix else True)
        return jax.tree.map(
            lambda a: self.unless_invalid(jnp.where(is_valid, a, jnp.nan if is_float(a) else -1)),
            fn(self.rows(self.history, x), **inputs),
        )

    def smooth(self, value: Array) -> dict[str, Distribution]:
        return jax.tree.map(self.as_given, self.in_hindsight(self.network.smooth, value))

    def continued(self, value: Array, covariates: Array | None) -> dict[str, Array]:
        """The arguments of the event that follows `value`."""
        event = self.as_ordered or self
        return event.after(value, event.clean(event.read(value))[1], covariates)

    def supports(self) -> Constraint:
        """One step's support, with bounds that broadcast against a whole event."""

        def align(bound: Array) -> Array:
            missing = 1 + len(self.layout.step_shape) - bound.ndim
            return self.to_stored(jnp.expand_dims(bound, range(1, 1 + missing)))

        return jax.tree.map(align, self.each_support(lambda support: support))
