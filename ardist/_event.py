"""The mathematics of one event, with no batch axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from ._arrays import Shape, is_float, per_row
from ._packing import Skeleton
from ._shortcuts import Shortcut, shortcut
from .heads._base import Head, conditional
from .networks._protocol import Network, rows_from


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What is known of an event before any number is."""

    position_shape: Shape
    step_shape: Shape
    dtype: np.dtype
    outputs: Skeleton  # the shapes and dtypes of one row
    family: type  # of one step's distribution
    support: Skeleton | None  # of one step; None if it holds arrays
    support_moves: bool  # with the outputs, so that `support` is only an outer bound
    is_discrete: bool
    has_rsample: bool
    uses_position: bool
    order: bytes | None = None  # if it is concrete

    @property
    def steps(self) -> int:
        return math.prod(self.position_shape)

    @property
    def event_shape(self) -> Shape:
        return self.position_shape + self.step_shape


def squeeze_single_output(outputs: PyTree) -> PyTree:
    """One row's outputs, with a lone output as a scalar."""
    return outputs[0] if getattr(outputs, "shape", None) == (1,) else outputs


@dataclass(frozen=True)
class Event:
    """One event's parts. Arrays named `x` are in generation order, `value` in stored position."""

    layout: Layout
    network: Network
    head: Head
    traced_order: Int[Array, " steps"] | None = None
    prefix: Shaped[Array, "n *step"] | None = None
    covariates: Float[Array, "rows covariates"] | None = None
    context: Float[Array, " context"] | None = None
    lengths: Int[Array, ""] | None = None
    prefix_lengths: Int[Array, ""] | None = None
    is_clean: bool = False  # whether the counted values are known to be in the support
    count_bound: int | None = None  # known to hold for every value; only count heads have one

    @property
    def steps(self) -> int:
        return self.layout.steps

    @property
    def order(self) -> Any:
        if self.layout.order is None:
            return self.traced_order
        return np.frombuffer(self.layout.order, np.int32)

    @property
    def positions(self) -> Int[Array, " steps"]:
        return jnp.arange(self.steps) if self.order is None else jnp.asarray(self.order)

    @property
    def history(self) -> Shaped[Array, "n *step"]:
        """The prefix, in the dtype of the steps."""
        if self.prefix is None:
            return jnp.zeros((0, *self.layout.step_shape), self.layout.dtype)
        return self.prefix.astype(self.layout.dtype)

    @property
    def first_row(self) -> Any:
        return len(self.history) if self.prefix_lengths is None else self.prefix_lengths

    @property
    def counted(self) -> Bool[Array, " steps"]:
        return jnp.arange(self.steps) < (self.steps if self.lengths is None else self.lengths)

    def to_steps(self, value: Array) -> Array:
        """From stored position to generation order."""
        x = value.reshape(self.steps, *value.shape[len(self.layout.position_shape) :])
        return x if self.order is None else x[self.order]

    def to_stored(self, x: Array) -> Array:
        x = x if self.order is None else x[self.order.argsort()]
        return x.reshape(self.layout.position_shape + x.shape[1:])

    def rows(self, before: Array, during: Array) -> Array:
        """The prefix's rows and then the steps'. After a short prefix, the last step repeats."""
        rows = jnp.concatenate([before, during])
        if self.prefix_lengths is None:
            return rows
        index = jnp.arange(len(rows))
        later = jnp.minimum(index - self.prefix_lengths + len(before), len(rows) - 1)
        return rows[jnp.where(index < self.prefix_lengths, index, later)]

    def inputs(self, through_padding: bool = False) -> dict[str, Array]:
        """The network's keyword arguments, with covariates by row."""
        inputs = {} if self.context is None else {"context": self.context}
        if self.covariates is None:
            return inputs
        before, during = jnp.split(self.covariates, [len(self.history)])
        during = during if self.order is None else during[self.order]
        if self.lengths is not None:
            kept = self.counted[:, None] | (through_padding & jnp.isfinite(during))
            during = jnp.where(kept, during, jnp.where(jnp.isfinite(during[:1]), during[:1], 0))
        return inputs | {"covariates": self.rows(before, during)}

    def blank_outputs(self) -> PyTree:
        zeros = lambda row: jnp.zeros((self.steps, *row.shape), row.dtype)  # noqa: E731
        return jax.tree.map(zeros, self.layout.outputs.tree)

    def outputs(self, x: Shaped[Array, "steps *step"], through_padding: bool = False) -> PyTree:
        """The network's rows for the steps, from one parallel pass."""
        if self.steps == 0:
            return self.blank_outputs()
        x, inputs = self.rows(self.history, x), self.inputs(through_padding)
        if self.prefix_lengths is None:
            return rows_from(self.network, x, self.first_row, inputs)
        return jax.tree.map(
            lambda rows: jax.lax.dynamic_slice_in_dim(rows, self.first_row, self.steps),
            self.network(x, **inputs),
        )

    def conditional(self, outputs: PyTree, position: Any) -> Distribution:
        return conditional(self.head, squeeze_single_output(outputs), position)

    def each_step(self, fn: Callable[..., Any], outputs: PyTree, *args: Any) -> Any:
        """`fn(conditional, *args)` at every step."""

        def one_step(row: PyTree, position: Array, *args: Any) -> Any:
            return fn(self.conditional(row, position), *args)

        return jax.vmap(one_step)(outputs, self.positions, *args)

    def each_support(self, fn: Callable[..., Any], *args: Any) -> Any:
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
        """`x` as the network and the head may see it, and which of its steps are in the support."""
        x = x.astype(jnp.promote_types(x.dtype, self.layout.dtype))
        if self.lengths is not None:
            # Masking the result would leave NaN in the gradient; a copy of step 0 cannot.
            x = jnp.where(per_row(self.counted, x), x, x[:1])
        if self.is_clean:
            return x.astype(self.layout.dtype), jnp.ones(self.steps, bool)

        def contains(support: Constraint, value: Array) -> Array:
            if self.layout.is_discrete:
                return jnp.all(support(value)) & jnp.all(value.astype(self.layout.dtype) == value)
            return jnp.all(support(value))

        inside = self.each_support(contains, x)
        return jnp.where(per_row(inside, x), x.astype(self.layout.dtype), self.filler()), inside

    def terms(self, x: Array) -> Float[Array, " steps"]:
        """The chain rule's terms."""
        terms, inside = self._terms_and_support(x)
        return self.unless_invalid(jnp.where(inside, terms, -jnp.inf))

    def _terms_and_support(
        self, x: Array, reads: Array | None = None
    ) -> tuple[Float[Array, " steps"], Bool[Array, " steps"]]:
        x, inside = self.clean(x)
        outputs = self.outputs(x if reads is None else self.clean(self.to_steps(reads))[0])
        if self.lengths is None:
            return self.each_step(self.score, outputs, x), inside
        counted = self.counted
        outputs = jax.tree.map(lambda a: jnp.where(per_row(counted, a), a, a[:1]), outputs)
        return jnp.where(counted, self.each_step(self.score, outputs, x), 0.0), inside | ~counted

    def score(self, distribution: Any, value: Array) -> Array:
        if self.count_bound is not None:
            return distribution.log_prob_up_to(self.count_bound, value)
        log_prob = distribution.log_prob(value)
        if self.layout.support_moves:
            return jnp.where(distribution.support(value), log_prob, -jnp.inf)
        return log_prob

    def unless_invalid(self, result: Array) -> Array:
        """NaN (or -1) if an argument that was traced, and so not checked, is out of range."""
        valid = []
        if self.lengths is not None:
            valid.append((self.lengths >= 0) & (self.lengths <= self.steps))
        if self.prefix_lengths is not None:
            valid.append((self.prefix_lengths >= 0) & (self.prefix_lengths <= len(self.history)))
        if self.traced_order is not None:
            valid.append(jnp.all(self.traced_order.sort() == jnp.arange(self.steps)))
        if self.prefix is not None and is_float(self.prefix) and not is_float(self.history):
            exists = per_row(jnp.arange(len(self.prefix)) < self.first_row, self.prefix)
            valid.append(jnp.all(self.history == self.prefix, where=exists))
        if not valid:
            return result
        return jnp.where(jnp.stack(valid).all(), result, jnp.nan if is_float(result) else -1)

    def log_prob(self, value: Array, reads: Array | None = None, **known: Any) -> Float[Array, ""]:
        """The network reads `value` too, unless it is given something else.

        `known` sets the fields that say what is known of `value`.
        """
        parts = Shortcut(self.network, self.head)
        if reads is None and self.steps:
            count = self.steps if self.lengths is None else self.lengths
            rows = self.history, self.steps, self.first_row, count
            parts = shortcut(self.network, self.head, *rows)
        event = replace(self, network=parts.network, head=parts.head, **known)
        terms, inside = event._terms_and_support(self.to_steps(value), reads)
        # Selecting once, after the sum, keeps a mask out of every step's gradient.
        total = jnp.where(event.is_clean or inside.all(), parts.total(terms), -jnp.inf)
        return self.unless_invalid(total)

    def step_log_probs(self, value: Array) -> Float[Array, "*positions"]:
        return self.to_stored(self.terms(self.to_steps(value)))

    def conditionals(self, value: Array) -> Distribution:
        """One step's distribution, with the positions' axes stacked on each of its arrays."""
        x, _ = self.clean(self.to_steps(value))
        outputs = jax.tree.map(self.unless_invalid, self.outputs(x))
        return jax.tree.map(self.to_stored, self.each_step(lambda d: d, outputs))

    def supports(self) -> Constraint:
        """One step's support, with bounds that broadcast against a whole event."""

        def align(bound: Array) -> Array:
            missing = 1 + len(self.layout.step_shape) - bound.ndim
            return self.to_stored(jnp.expand_dims(bound, range(1, 1 + missing)))

        return jax.tree.map(align, self.each_support(lambda support: support))

    def scored(self) -> Bool[Array, "*positions"]:
        return self.to_stored(self.counted)

    def continued(self, value: Array, covariates: Array | None) -> dict[str, Array]:
        """The arguments of the event that follows `value`, given its own rows of covariates."""
        arguments = {"prefix": self.rows(self.history, self.to_steps(value))}
        if self.lengths is not None or self.prefix_lengths is not None:
            total = self.first_row + self.counted.sum()
            arguments["prefix_lengths"] = self.unless_invalid(total)
        if covariates is not None:
            arguments["covariates"] = jnp.concatenate([self.inputs()["covariates"], covariates])
        return arguments
