"""The density of one unbatched series, as a product of one-step conditionals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from .._util.arrays import is_float, per_row
from .._util.elementwise import Rescaled
from .._util.permutations import moved_first
from ..heads._adapter import with_covariates
from ..heads._interface import AbstractHead, Position, squeeze_single_output
from ..networks._interface import AbstractNetwork, Inputs, rows_from
from .layout import Series
from .tokens import after_stop, last_stop


def unless_after_invalid(valid: Bool[Array, " steps"], rows: Array) -> Array:
    """NaN (for integers, -1) at each step that follows an invalid value."""
    first_invalid = jnp.append(valid, False).argmin()
    is_known = per_row(jnp.arange(len(rows)) <= first_invalid, rows)
    return jnp.where(is_known, rows, jnp.nan if is_float(rows) else -1)


@dataclass(frozen=True, kw_only=True)
class Event(Series):
    """A series, with the network and the head that model it."""

    network: AbstractNetwork
    head: AbstractHead
    is_clean: bool = False  # whether the observed values are known to be in the support
    most_gaps: int | None = None  # a bound on the rows that are gaps, but not padding
    as_ordered: Event | None = None  # the event before `with_gaps_last` reordered it

    def with_gaps_last(self) -> Event:
        """Moves missing steps last, which marginalises them, if the network allows any order."""
        if self.observed is None or not self.network.traits.reads_positions:
            return self
        order = moved_first(self.to_stored(self.has_value).ravel(), self.order)
        return replace(self, order=order, as_ordered=self)

    def conditions(self) -> list[Bool[Array, ""]]:
        valid = super().conditions()
        required = self.network.required_order(len(self.history), self.steps)
        if required is not None and self.order is not None:
            valid.append(jnp.all(self.order == jnp.array(required)))
        needs_whole_steps = self.network.traits.gaps == "steps" or self.as_ordered is not None
        if needs_whole_steps and self.layout.step_shape:
            flags, axes = self.observed_rows(), self.layout.step_axes
            valid.append(jnp.all(flags.all(axes) == flags.any(axes)))
        return valid

    def inputs(self, drawing: bool = False) -> Inputs:
        inputs, traits = super().inputs(drawing), self.network.traits
        if traits.gaps is None:
            inputs.pop("observed", None)
        if self.most_gaps is not None:
            inputs["most_gaps"] = self.most_gaps  # type: ignore[assignment]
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
        """The network's outputs at every step (not for the prefix), from one parallel pass."""
        if self.steps == 0:
            return self.blank_outputs()
        inputs = self.inputs(drawing)
        return self.over_rows(lambda rows, first: rows_from(self.network, rows, first, inputs), x)

    def conditional(self, outputs: PyTree, position: Position) -> Distribution:
        head = self.head
        if self.layout.head_reads_covariates:
            head = with_covariates(head, self.covariates_at(position))
        return head(squeeze_single_output(outputs), position)

    def each_step(self, fn: Callable[..., PyTree], outputs: PyTree, *args: PyTree) -> PyTree:
        """`fn(conditional, *args)` at every step."""

        def one_step(row: PyTree, position: Position, *args: PyTree) -> PyTree:
            return fn(self.conditional(row, position), *args)

        return jax.vmap(one_step)(outputs, self.positions, *args)

    def each_support(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`fn(support, *args)` at every step, with a support that does not depend on outputs."""
        if self.layout.support is not None:
            support = self.layout.support.tree
            return jax.vmap(lambda *args: fn(support, *args), axis_size=self.steps)(*args)
        return self.each_step(lambda d, *args: fn(d.support, *args), self.blank_outputs(), *args)

    def filler(self) -> Shaped[Array, "steps *step"]:
        """Placeholder values in the support, for steps that are not known yet."""
        blank = jnp.zeros(self.layout.step_shape, self.layout.dtype)
        return self.each_support(lambda support: support.feasible_like(blank).astype(blank.dtype))

    def clean(self, x: Array) -> tuple[Shaped[Array, "steps *step"], Bool[Array, " steps"]]:
        """Replaces gaps, padding and invalid values in `x`, and flags the steps that are valid."""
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
        return self.masked(self.each_step(score, *self._outputs_and_values(x), *args))

    def _outputs_and_values(self, x: Array) -> tuple[PyTree, Array]:
        outputs = self.for_scoring(self.outputs(x))
        return outputs, x if self.scored is None else self.for_scoring(x)

    def scores(self, x: Array) -> Float[Array, " steps"]:
        """The conditional log probability of each step of an `x` that came from `clean`."""
        if self._has_partial_steps:
            return self.by_step(self.head.marginal_log_prob, x, self.exists)
        return self.by_step(self.score, x)

    @property
    def _has_partial_steps(self) -> bool:
        takes_them = bool(self.layout.step_shape) and self.network.traits.gaps == "entries"
        return takes_them and self.observed is not None

    def total_score(self, x: Array) -> Float[Array, ""]:
        """The sum of the `scores`."""
        if self._has_partial_steps:
            return self.scores(x).sum()
        outputs, x = self._outputs_and_values(x)
        if (total := self.head.total_log_prob(outputs, x, self.counted)) is not None:
            return total
        return self.masked(self.each_step(self.score, outputs, x)).sum()

    def with_safe_padding(self, x: Array) -> Array:
        """Pads by repeating the series, since constant padding can make `log(var)` infinite."""
        if not self.is_padded or self.network.traits.stays_finite:
            return x
        return x[jnp.arange(self.steps) % jnp.maximum(self.length, 1)]

    def terms(self, x: Array) -> Float[Array, " steps"]:
        """Each step's conditional log probability: -inf at an invalid value, and NaN after it."""
        x, valid = self.clean(x)
        terms = self.scores(self.with_safe_padding(x))
        terms = jnp.where(valid, self.masked(unless_after_invalid(valid, terms)), -jnp.inf)
        return self.unless_invalid(terms)

    def log_prob(self, value: Array, is_clean: bool = False) -> Float[Array, ""]:
        event = replace(self, is_clean=is_clean)
        x, valid = event.clean(self.read(value))
        log_det_jacobian = jnp.sum(self.log_det_jacobian(value))
        total = event.total_score(event.with_safe_padding(x)) + log_det_jacobian
        # An invalid value makes the whole result -inf. Masking the total instead of each term
        # saves the gradient a pass over all the steps.
        return self.unless_invalid(jnp.where(is_clean or valid.all(), total, -jnp.inf))

    def step_log_probs(self, value: Array) -> Float[Array, "*positions"]:
        return self.to_stored(self.terms(self.read(value)) + self.log_det_jacobian(value))

    def _outputs_given(self, x: Array, valid: Array) -> PyTree:
        if self.as_ordered is not None and self.network.traits.gaps is None:
            valid &= self.has_value  # The network would read a gap's placeholder as data.
        # The padding has conditionals too, and to the network it is more gaps.
        event = replace(self, most_gaps=None) if self.is_padded else self
        outputs = event.outputs(self.with_safe_padding(x))
        if self.layout.covariates_have_gaps:
            is_known = jnp.isfinite(self.steps_of(self.covariate_rows())).all(1)
            outputs = jax.tree.map(lambda a: jnp.where(per_row(is_known, a), a, jnp.nan), outputs)
        return jax.tree.map(lambda a: self.unless_invalid(unless_after_invalid(valid, a)), outputs)

    def conditionals(self, value: Array) -> Distribution:
        """All the one-step conditionals as one distribution, batched over the positions."""
        outputs = self._outputs_given(*self.clean(self.read(value)))
        if self.transform is None:
            return jax.tree.map(self.to_stored, self.each_step(lambda d: d, outputs))
        return jax.tree.map(self.to_stored, self.each_step(Rescaled, outputs, self.transforms()))

    def residuals(self, value: Array, key: PRNGKeyArray) -> Float[Array, "*event"]:
        x, valid = self.clean(self.read(value))
        uniforms = jax.random.uniform(key, x.shape, minval=jnp.finfo(float).eps)
        resid = self.each_step(self.head.residual, self._outputs_given(x, valid), x, uniforms)
        if self.transform is not None:  # A decreasing transform swaps the tails.
            resid *= jnp.sign(
                jax.jvp(lambda x: self.to_steps(self.written(x)), (x,), (x * 0 + 1,))[1]
            )
        counts = self.exists & per_row(self.counted & valid, resid)
        resid = self.to_stored(jnp.where(counts, resid, jnp.nan))
        return jnp.where(after_stop(value, self.layout, self.stopped_with), jnp.nan, resid)

    def given_all_observations(self, fn: Callable[..., PyTree], value: Array) -> PyTree:
        """`fn(rows, **inputs)`, for a `fn` such as a smoother that reads all observed values."""
        x, valid = self.clean(self.read(value))
        inputs = self.inputs(drawing=True) | {"observed": self.observed_rows()}
        is_valid = valid.all() & (self.can_start() if self.network.traits.checks_prefix else True)
        return jax.tree.map(
            lambda a: self.unless_invalid(jnp.where(is_valid, a, jnp.nan if is_float(a) else -1)),
            fn(self.rows(self.history, x), **inputs),
        )

    def smooth(self, value: Array) -> dict[str, Distribution]:
        return jax.tree.map(self.as_given, self.given_all_observations(self.network.smooth, value))

    def continued(self, value: Array, covariates: Array | None) -> dict[str, Array]:
        """The arguments (prefix and so on) of the event that continues the series `value`."""
        event = self.as_ordered or self
        arguments = event.after(value, event.clean(event.read(value))[1], covariates)
        if self.layout.stop_tokens:
            arguments["stopped_with"] = last_stop(self, self.to_steps(value))
        return arguments

    def supports(self) -> Constraint:
        """One step's support, with bounds that broadcast against a whole event."""

        def align(bound: Array) -> Array:
            missing = 1 + len(self.layout.step_shape) - bound.ndim
            return self.to_stored(jnp.expand_dims(bound, range(1, 1 + missing)))

        return jax.tree.map(align, self.each_support(lambda support: support))
