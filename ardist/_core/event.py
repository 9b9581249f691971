"""Computes the density of one unbatched series, as a product of one-step conditionals.

As in `layout`, an array named `value` is in stored position and on the data's scale, and an array
named `x` is in the order of generation and on the model's scale.
"""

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
from ..networks._interface import AbstractNetwork, Inputs, outputs_from_row
from .layout import Series
from .tokens import after_stop, earlier_stop, last_stop


def unless_after_invalid(is_valid: Bool[Array, " steps"], rows: Array) -> Array:
    """Returns `rows` with NaN (for integers, -1) at every step after the first invalid one."""
    first_invalid = jnp.append(is_valid, False).argmin()
    is_known = per_row(jnp.arange(len(rows)) <= first_invalid, rows)
    return jnp.where(is_known, rows, jnp.nan if is_float(rows) else -1)


@dataclass(frozen=True, kw_only=True)
class Event(Series):
    """A series, together with the network and the head that model it.

    Attributes:
        network: The network, adapted to the whole interface.
        head: The head, adapted to the whole interface.
        is_clean: Whether the observed values are already known to be in the support.
        max_gaps: An upper bound on the number of rows that are gaps, not counting the padding.
        before_reordering: The original event, if `with_gaps_last` has changed the order.
    """

    network: AbstractNetwork
    head: AbstractHead
    is_clean: bool = False
    max_gaps: int | None = None
    before_reordering: Event | None = None

    def with_gaps_last(self) -> Event:
        """Moves the gaps to the end of the order, if the network allows any order.

        No observed step then depends on a gap, so leaving out the gaps' terms integrates them out.
        """
        if self.observed is None or not self.network.traits.reads_positions:
            return self
        order = moved_first(self.to_stored(self.has_value).ravel(), self.order)
        return replace(self, order=order, before_reordering=self)

    def validity_conditions(self) -> list[Bool[Array, ""]]:
        """Adds the network's requirements on the order and the gaps to those of the series."""
        conditions = super().validity_conditions()
        required_order = self.network.required_order(len(self.history), self.steps)
        if required_order is not None and self.order is not None:
            conditions.append(jnp.all(self.order == jnp.array(required_order)))
        is_reordered = self.before_reordering is not None
        needs_whole_steps = self.network.traits.gaps == "steps" or is_reordered
        if needs_whole_steps and self.layout.step_shape:
            is_observed = self.observed_rows()
            step_axes = self.layout.step_axes
            conditions.append(jnp.all(is_observed.all(step_axes) == is_observed.any(step_axes)))
        return conditions

    def inputs(self, drawing: bool = False) -> Inputs:
        """Returns the keyword arguments of the network, including those that its traits ask for."""
        inputs = super().inputs(drawing)
        traits = self.network.traits
        if traits.gaps is None:
            inputs.pop("observed", None)
        if self.max_gaps is not None:
            inputs["max_gaps"] = self.max_gaps  # type: ignore[assignment]
        if traits.reads_positions:
            prefix_positions = jnp.arange(len(self.history))
            inputs["positions"] = self.rows(prefix_positions, self.first_row + self.positions)
        if traits.checks_prefix and self.prefix_lengths is not None:
            inputs["prefix_length"] = self.prefix_lengths  # type: ignore[assignment]
        return inputs

    def can_start(self) -> Bool[Array, ""]:
        """Returns True if the prefix is enough for the network to give the steps a density."""
        rows = self.rows(self.history, self.filler())
        return self.network.can_start(rows, len(self.history), **self.inputs())

    def why_cannot_start(self) -> str:
        """Returns the network's error message for an event whose `can_start` is false."""
        rows = self.rows(self.history, self.filler())
        return self.network.why_not(rows, len(self.history), **self.inputs())

    def blank_outputs(self) -> PyTree:
        """Returns zeros in the shapes of `outputs`, without running the network."""
        return jax.tree.map(
            lambda row: jnp.zeros((self.steps, *row.shape), row.dtype), self.layout.outputs.tree
        )

    def outputs(self, x: Shaped[Array, "steps *step"], drawing: bool = False) -> PyTree:
        """Returns the network's outputs at the steps, but not the prefix, from one pass."""
        if self.steps == 0:
            return self.blank_outputs()
        inputs = self.inputs(drawing)
        return self.over_rows(
            lambda rows, start: outputs_from_row(self.network, rows, start, inputs), x
        )

    def conditional(self, outputs: PyTree, position: Position) -> Distribution:
        """Returns the distribution of the step at `position`, given its row of outputs."""
        head = self.head
        if self.layout.head_reads_covariates:
            head = with_covariates(head, self.covariates_at(position))
        return head(squeeze_single_output(outputs), position)

    def each_step(self, fn: Callable[..., PyTree], outputs: PyTree, *args: PyTree) -> PyTree:
        """Maps `fn(conditional, *args)` over the steps. Each of `args` has a row for each step."""

        def one_step(row: PyTree, position: Position, *args: PyTree) -> PyTree:
            return fn(self.conditional(row, position), *args)

        return jax.vmap(one_step)(outputs, self.positions, *args)

    def each_support(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Maps `fn(support, *args)` over the steps, without running the network.

        If the head's support depends on the outputs, `fn` gets a fixed support that contains it.
        """
        if self.layout.support is not None:
            support = self.layout.support.tree
            return jax.vmap(lambda *args: fn(support, *args), axis_size=self.steps)(*args)
        return self.each_step(lambda d, *args: fn(d.support, *args), self.blank_outputs(), *args)

    def filler(self) -> Shaped[Array, "steps *step"]:
        """Returns a placeholder in the support for each step, to stand in for unknown values."""
        zeros = jnp.zeros(self.layout.step_shape, self.layout.dtype)
        return self.each_support(lambda support: support.feasible_like(zeros).astype(zeros.dtype))

    def clean(self, x: Array) -> tuple[Shaped[Array, "steps *step"], Bool[Array, " steps"]]:
        """Replaces the gaps, the padding and any values outside the support with harmless values.

        Returns:
            The cleaned `x`, and a mask that is false at the steps that were outside the support.
        """
        x = x.astype(jnp.promote_types(x.dtype, self.layout.dtype))
        if self.observed is not None:
            x = jnp.where(self.to_steps(self.observed), x, self.filler())
        x = self.replace_padding(x)
        if self.is_clean:
            return x.astype(self.layout.dtype), jnp.ones(self.steps, bool)

        def contains(support: Constraint, value: Array) -> Array:
            if self.layout.is_discrete:
                return jnp.all(support(value)) & jnp.all(value.astype(self.layout.dtype) == value)
            return jnp.all(support(value))

        is_in_support = self.each_support(contains, x)
        x = jnp.where(per_row(is_in_support, x), x.astype(self.layout.dtype), self.filler())
        return x, is_in_support | ~self.in_series

    def score(self, distribution: Distribution, value: Shaped[Array, "*step"]) -> Float[Array, ""]:
        """Returns the log density of one step's value under its conditional `distribution`."""
        log_prob = distribution.log_prob(value)
        if self.layout.support_moves:  # `clean` could test only an outer bound of this support.
            return jnp.where(distribution.support(value), log_prob, -jnp.inf)
        return log_prob

    def _score_each_step(
        self, score: Callable[..., Array], x: Array, *args: Array
    ) -> Float[Array, " steps"]:
        """Maps `score(conditional, value, *args)` over a clean `x`. Uncounted steps get 0."""
        return self.mask_terms(self.each_step(score, *self._outputs_and_values(x), *args))

    def _outputs_and_values(self, x: Array) -> tuple[PyTree, Array]:
        """Returns the outputs and values to score, with safe rows where a step is not scored."""
        outputs = self.replace_unscored(self.outputs(x))
        values = x if self.scored is None else self.replace_unscored(x)
        return outputs, values

    def scores(self, x: Array) -> Float[Array, " steps"]:
        """Returns each step's conditional log density. `x` must have come from `clean`."""
        if self._has_partial_steps:
            return self._score_each_step(self.head.marginal_log_prob, x, self.exists)
        return self._score_each_step(self.score, x)

    @property
    def _has_partial_steps(self) -> bool:
        """True if a vector step may have both observed and missing entries."""
        takes_partial_steps = bool(self.layout.step_shape) and self.network.traits.gaps == "entries"
        return takes_partial_steps and self.observed is not None

    def total_score(self, x: Array) -> Float[Array, ""]:
        """Returns the sum of `scores(x)`, by the head's faster route if it has one."""
        if self._has_partial_steps:
            return self.scores(x).sum()
        outputs, x = self._outputs_and_values(x)
        if (total := self.head.total_log_prob(outputs, x, self.counted)) is not None:
            return total
        return self.mask_terms(self.each_step(self.score, outputs, x)).sum()

    def with_safe_padding(self, x: Array) -> Array:
        """Pads by repeating the series, since constant padding can make `log(var)` infinite."""
        if not self.is_padded or self.network.traits.stays_finite:
            return x
        return x[jnp.arange(self.steps) % jnp.maximum(self.length, 1)]

    @property
    def _needs_a_test_of_stops(self) -> bool:
        """True if a step has no term that would be -inf for another value after a stop token."""
        return self.scored is not None and bool(self.layout.stop_tokens)

    def _obeys_stops(self, x: Array) -> Bool[Array, " steps"]:
        """Returns a mask that is false where `x` has stopped, but does not repeat its token."""
        stops = earlier_stop(x.reshape(self.layout.event_shape), self.layout, self.stopped_with)
        return (stops.ravel() < 0) | (x == stops.ravel()) | ~self.in_series

    def terms(self, x: Array) -> Float[Array, " steps"]:
        """Returns each step's conditional log density, for an `x` that need not be clean.

        The term of a value outside the support is -inf, and the later terms are NaN.
        """
        x, is_valid = self.clean(x)
        if self._needs_a_test_of_stops:
            is_valid &= self._obeys_stops(x)
        terms = self.scores(self.with_safe_padding(x))
        terms = self.mask_terms(unless_after_invalid(is_valid, terms))
        return self.unless_invalid(jnp.where(is_valid, terms, -jnp.inf))

    def log_prob(self, value: Array, is_clean: bool = False) -> Float[Array, ""]:
        """Returns the log density of `value`. If `is_clean`, the test of the support is skipped."""
        event = replace(self, is_clean=is_clean)
        x, is_valid = event.clean(self.read(value))
        log_det_jacobian = jnp.sum(self.log_det_jacobian(value))
        total = event.total_score(event.with_safe_padding(x)) + log_det_jacobian
        # An invalid value makes the whole result -inf. Masking the total instead of each term
        # saves the gradient a pass over all the steps.
        is_all_valid = True if is_clean else is_valid.all()
        if self._needs_a_test_of_stops:
            is_all_valid = self._obeys_stops(x).all() & is_all_valid
        return self.unless_invalid(jnp.where(is_all_valid, total, -jnp.inf))

    def step_log_probs(self, value: Array) -> Float[Array, "*positions"]:
        return self.to_stored(self.terms(self.read(value)) + self.log_det_jacobian(value))

    def _outputs_where_defined(self, x: Array, is_valid: Array) -> PyTree:
        """Returns the outputs for a clean `x`, with NaN at each step that has no conditional."""
        if self.before_reordering is not None and self.network.traits.gaps is None:
            is_valid &= self.has_value  # The network would read a gap's placeholder as data.
        # The padding has conditionals too. The network sees it as more gaps, which the bound on
        # their number does not include.
        event = replace(self, max_gaps=None) if self.is_padded else self
        outputs = event.outputs(self.with_safe_padding(x))
        if self.layout.covariates_have_gaps:
            has_covariates = jnp.isfinite(self.steps_of(self.covariate_rows())).all(1)
            outputs = jax.tree.map(
                lambda rows: jnp.where(per_row(has_covariates, rows), rows, jnp.nan), outputs
            )
        return jax.tree.map(
            lambda rows: self.unless_invalid(unless_after_invalid(is_valid, rows)), outputs
        )

    def conditionals(self, value: Array) -> Distribution:
        """Returns all the one-step conditionals as one distribution, stacked over the positions."""
        outputs = self._outputs_where_defined(*self.clean(self.read(value)))
        if self.transform is None:
            stacked = self.each_step(lambda d: d, outputs)
        else:
            stacked = self.each_step(Rescaled, outputs, self.transforms())
        return jax.tree.map(self.to_stored, stacked)

    def residuals(self, value: Array, key: PRNGKeyArray) -> Float[Array, "*event"]:
        """Returns the quantile residuals of `value`, with NaN at the entries that have no term."""
        x, is_valid = self.clean(self.read(value))
        uniforms = jax.random.uniform(key, x.shape, minval=jnp.finfo(float).eps)
        outputs = self._outputs_where_defined(x, is_valid)
        residuals = self.each_step(self.head.residual, outputs, x, uniforms)
        if self.transform is not None:  # A decreasing transform swaps the tails.
            _, slopes = jax.jvp(lambda x: self.to_steps(self.write(x)), (x,), (x * 0 + 1,))
            residuals *= jnp.sign(slopes)
        has_residual = self.exists & per_row(self.counted & is_valid, residuals)
        residuals = self.to_stored(jnp.where(has_residual, residuals, jnp.nan))
        return jnp.where(after_stop(value, self.layout, self.stopped_with), jnp.nan, residuals)

    def given_all_observations(self, fn: Callable[..., PyTree], value: Array) -> PyTree:
        """Calls `fn(rows, **inputs)`, for a `fn` that reads all observed values, like a smoother.

        The result is NaN (for integers, -1) if a value is invalid or the network cannot start.
        """
        x, is_valid_step = self.clean(self.read(value))
        inputs = self.inputs(drawing=True) | {"observed": self.observed_rows()}
        is_valid = is_valid_step.all()
        is_valid &= self.can_start() if self.network.traits.checks_prefix else True

        def mark_if_invalid(leaf: Array) -> Array:
            return self.unless_invalid(jnp.where(is_valid, leaf, jnp.nan if is_float(leaf) else -1))

        return jax.tree.map(mark_if_invalid, fn(self.rows(self.history, x), **inputs))

    def smooth(self, value: Array) -> dict[str, Distribution]:
        components = self.given_all_observations(self.network.smooth, value)
        return jax.tree.map(self.rows_to_stored, components)

    def forecast_arguments(self, value: Array, future_covariates: Array | None) -> dict[str, Array]:
        """Returns the prefix and other arguments of the event that continues the series `value`."""
        event = self if self.before_reordering is None else self.before_reordering
        _, is_valid = event.clean(event.read(value))
        arguments = event.continuation_arguments(value, is_valid, future_covariates)
        if self.layout.stop_tokens:
            arguments["stopped_with"] = last_stop(self, self.to_steps(value))
        return arguments

    def supports(self) -> Constraint:
        """Returns the support of one step, with bounds that broadcast against a whole event."""

        def align(bound: Array) -> Array:
            num_missing_axes = 1 + len(self.layout.step_shape) - bound.ndim
            return self.to_stored(jnp.expand_dims(bound, range(1, 1 + num_missing_axes)))

        return jax.tree.map(align, self.each_support(lambda support: support))
