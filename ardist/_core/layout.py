"""Describes one series: its shapes, which of its values exist and count, and where they are stored.

A series is held in three forms, and the methods of `Series` convert between them:

    stored value --read--> steps --rows--> [prefix that exists | steps | padding]

An array named `value` is as the user has it: in stored position, and on the data's scale. An array
named `x` has one row for each step: it is in the order of generation, and on the model's scale. An
array named `rows` is what the network reads: the prefix, followed by the steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped
from numpyro.distributions.transforms import Transform

from .._util.arrays import Mask, Shape, default_float, is_concrete, is_float, per_row
from .._util.elementwise import forward, invert
from .._util.packing import Skeleton
from ..heads._interface import Noise
from ..networks._interface import Inputs


@dataclass(frozen=True)
class ValueLayout:
    """The shape and the kind of one event's values, whatever distribution they have.

    Attributes:
        position_shape: The shape of the positions, each of which one step generates.
        step_shape: The shape of one step's value.
        dtype: The dtype of the values.
        is_discrete: Whether all the values are discrete.
        has_masses: Whether some values have a probability mass instead of a density. Integers do,
            and so does the 0 of a hurdle model.
    """

    position_shape: Shape
    step_shape: Shape
    dtype: np.dtype
    is_discrete: bool
    has_masses: bool

    @property
    def steps(self) -> int:
        return math.prod(self.position_shape)

    @property
    def step_axes(self) -> tuple[int, ...]:
        """The trailing axes of an array of values that belong to one step."""
        return tuple(range(-len(self.step_shape), 0))

    @property
    def event_shape(self) -> Shape:
        return self.position_shape + self.step_shape


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout(ValueLayout):
    """The shapes, dtypes and other static facts of one autoregressive event.

    Attributes:
        prefix_size: The number of rows in the prefix, including any padding.
        outputs: The shapes and dtypes of one row of the network's outputs.
        noise: The head's fast way to sample, if it has one.
        support: The support of one step, or None if its bounds are arrays.
        support_moves: Whether the head's support depends on the outputs or the covariates. If so,
            `support` is a fixed set that contains it.
        has_density: Whether the steps can be scored. A continuous head at temperature 0 cannot.
        has_rsample: Whether the draws are differentiable.
        has_sampler: Whether the head's distribution has a `sample` method.
        uses_position: Whether the head's distribution depends on the step's position.
        stop_token: The stop token, or a tuple of them if the user passed a sequence.
        is_constrained: Whether the head holds an automaton.
        head_reads_covariates: Whether the head is passed each step's row of the covariates.
        network_reads_covariates: Whether the network is passed the covariates, if there are any.
        prefix_has_gaps: Whether the prefix has gaps, or is traced and so might have some.
        max_prefix_gaps: An upper bound on the number of gaps in the prefix of any one series. It
            was counted, for example by a `TimeSeries`, before the values were traced.
        max_gaps: The same bound for the steps.
        covariates_have_gaps: Whether the covariates may be NaN at a step whose value is a gap.
        in_float64: Whether the event is computed in float64, although its arrays are float32.
    """

    prefix_size: int
    outputs: Skeleton
    noise: Noise | None
    support: Skeleton | None
    support_moves: bool
    has_density: bool
    has_rsample: bool
    has_sampler: bool
    uses_position: bool
    stop_token: int | tuple[int, ...] | None = None
    is_constrained: bool = False
    head_reads_covariates: bool = False
    network_reads_covariates: bool = True
    prefix_has_gaps: bool = False
    max_prefix_gaps: int | None = None
    max_gaps: int | None = None
    covariates_have_gaps: bool = False
    in_float64: bool = False

    def widened(self) -> Layout:
        """Returns the layout with float64 in place of float32."""

        def widen(dtype: np.dtype) -> np.dtype:
            return np.dtype(float) if dtype == np.float32 else dtype

        outputs = jax.tree.map(lambda row: row.update(dtype=widen(row.dtype)), self.outputs.tree)
        return replace(self, dtype=widen(self.dtype), outputs=Skeleton(outputs), in_float64=True)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """All the stop tokens, as a tuple that may be empty."""
        if self.stop_token is None:
            return ()
        return self.stop_token if isinstance(self.stop_token, tuple) else (self.stop_token,)

    def require_sampler(self) -> None:
        if not self.has_sampler:
            raise NotImplementedError(
                "This call needs draws, but the head's distribution has no `sample` method. Add "
                "one. Without it, the model can still be scored, fitted and compared."
            )

    @property
    def is_restricted(self) -> bool:
        """True if a stop token or an automaton restricts the sequences."""
        return self.stop_token is not None or self.is_constrained


def encode_order(order: Int[Array, "*batch steps"]) -> Float[Array, "*batch steps"]:
    """Returns `order + 1` as floats, which is how a distribution holds its order.

    The order is a leaf of the pytree, so that a new order compiles nothing. It is held as floats,
    because `jax.grad` refuses a distribution that holds integers. Only the ratios of the floats
    matter, so an optimiser's weight decay on the whole distribution leaves the order unchanged.

    A traced `order` that is not a permutation is encoded as NaN.
    """
    if is_concrete(order):
        return jax.device_put(np.asarray(order, default_float()) + 1)
    is_permutation = (order.sort() == jnp.arange(order.shape[-1])).all(-1, keepdims=True)
    return jnp.where(is_permutation, order + 1.0, jnp.nan)


def decode_order(code: Float[Array, "*batch steps"]) -> Int[Array, "*batch steps"]:
    """Inverts `encode_order`, even if the floats have since been scaled by a common factor."""
    numbers = np.asarray(code) if is_concrete(code) else jax.lax.stop_gradient(code)
    with np.errstate(invalid="ignore"):
        unit = numbers.max(-1, keepdims=True, initial=0) / max(numbers.shape[-1], 1)
        return (numbers / unit - 1).round().astype(np.int32)  # type: ignore[return-value]


def before_end(
    size: int, lengths: Int[Array, "*batch"] | None, order: Int[Array, "*batch size"] | None = None
) -> Mask:
    """Returns a mask of those of `size` stored positions that are not padding.

    The mask is concrete if `lengths` and `order` are.
    """
    if lengths is None:
        return np.ones(size, bool)
    lengths = np.asarray(lengths) if is_concrete(lengths) else lengths  # type: ignore[assignment]
    return lengths[..., None] > (np.arange(size) if order is None else order.argsort(-1))


def _invalid_marker(like: Array) -> float | int:
    """Returns the number that marks an invalid value in a prefix, where NaN would mean a gap."""
    return jnp.inf if is_float(like) else jnp.iinfo(like.dtype).min


def _is_invalid(values: Array) -> Array | bool:
    """Returns a mask of the values of a prefix that are not finite, or are `_invalid_marker`."""
    if is_float(values):
        return ~jnp.isfinite(values)
    return values == _invalid_marker(values) if values.dtype.kind == "i" else np.False_  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class Series:
    """The array arguments of one event, with no batch axes.

    Most fields are the arguments of `AutoregressiveDistribution`. The others are listed here.

    Attributes:
        layout: The static facts of the event.
        stopped_with: The stop token that ended the series before step 0, or -1.
        transform: The transform, each of whose parameters has as many axes as an event.
    """

    layout: Layout
    order: Int[Array, " steps"] | None = None
    prefix: Shaped[Array, "n *step"] | None = None
    covariates: Float[Array, "rows covariates"] | None = None
    context: Float[Array, " context"] | None = None
    lengths: Int[Array, ""] | None = None
    prefix_lengths: Int[Array, ""] | None = None
    observed: Bool[Array, "*event"] | None = None
    scored: Bool[Array, "*positions"] | None = None
    stopped_with: Int[Array, ""] | None = None
    transform: Transform | None = None

    @property
    def steps(self) -> int:
        return self.layout.steps

    @property
    def positions(self) -> Int[Array, " steps"]:
        """The flat position at which each step is stored."""
        return jnp.arange(self.steps) if self.order is None else self.order

    @property
    def _steps_by_position(self) -> Int[Array, " steps"]:
        """The step that generates each flat position, which is the inverse of `positions`."""
        return jnp.zeros(self.steps, int).at[self.positions].set(jnp.arange(self.steps))

    @property
    def history(self) -> Shaped[Array, "n *step"]:
        """The prefix on the model's scale and in the dtype of the steps, with 0 at its gaps."""
        if self.prefix is None:
            return jnp.zeros((0, *self.layout.step_shape), self.layout.dtype)
        history = self.prefix
        if self.transform is not None:
            history, _, _ = invert(self._step_transform, self.prefix)
        if self.layout.prefix_has_gaps:
            history = jnp.where(self._prefix_observed, history, 0)
        return history.astype(self.layout.dtype)

    @property
    def _step_transform(self) -> Transform:
        """The transform at the first position, for use on rows outside the event.

        Such rows are allowed only if the transform is the same at every position.
        """
        first_position = (0,) * len(self.layout.position_shape)
        return jax.tree.map(lambda parameter: parameter[first_position], self.transform)

    @property
    def _prefix_observed(self) -> Bool[Array, "n *step"]:
        if self.prefix is None or not self.layout.prefix_has_gaps:
            return jnp.ones(self.history.shape, bool)
        return ~jnp.isnan(self.prefix)

    @property
    def first_row(self) -> Int[Array, ""] | int:
        """The row of step 0, which is the number of prefix values that exist."""
        return len(self.history) if self.prefix_lengths is None else self.prefix_lengths

    @property
    def is_padded(self) -> bool:
        return self.lengths is not None or self.prefix_lengths is not None

    @property
    def length(self) -> Int[Array, ""] | int:
        """The number of steps before the padding."""
        return self.steps if self.lengths is None else self.lengths

    @property
    def in_series(self) -> Bool[Array, " steps"]:
        """A mask of the steps that are not padding."""
        return jnp.arange(self.steps) < self.length

    @property
    def exists(self) -> Bool[Array, "steps *step"]:
        """A mask of the entries that are neither padding nor gaps."""
        is_observed = jnp.ones((self.steps, *self.layout.step_shape), bool)
        if self.observed is not None:
            is_observed = self.to_steps(self.observed)
        return is_observed & per_row(self.in_series, is_observed)

    @property
    def has_value(self) -> Bool[Array, " steps"]:
        """A mask of the steps in which at least one entry exists."""
        return self.in_series if self.observed is None else self.exists.any(self.layout.step_axes)

    @property
    def counted(self) -> Bool[Array, " steps"]:
        """A mask of the steps that add a term to the log density."""
        if self.scored is None:
            return self.has_value
        return self.has_value & self.to_steps(self.scored)

    def to_steps(self, value: Shaped[Array, "..."]) -> Shaped[Array, "steps ..."]:
        """Flattens the position axes of `value`, and puts them in the order of generation."""
        x = value.reshape(self.steps, *value.shape[len(self.layout.position_shape) :])
        return x if self.order is None else x[self.order]

    def to_stored(self, x: Shaped[Array, "steps ..."]) -> Shaped[Array, "..."]:
        """Inverts `to_steps`."""
        x = x if self.order is None else x[self._steps_by_position]
        return x.reshape(self.layout.position_shape + x.shape[1:])

    def read(self, value: Array) -> Shaped[Array, "steps *step"]:
        """Converts a stored value to steps on the model's scale.

        An entry outside the range of the transform becomes NaN.
        """
        if self.transform is None:
            return self.to_steps(value)
        x, _, is_in_range = invert(self.transform, value)
        return self.to_steps(jnp.where(is_in_range, x, jnp.nan))

    def write(self, x: Shaped[Array, "steps *step"]) -> Array:
        """Converts steps on the model's scale to a stored value, which inverts `read`."""
        stored = self.to_stored(x)
        return stored if self.transform is None else self.transform(stored)

    def write_draw(self, x: Shaped[Array, "steps *step"]) -> Array:
        """Does what `write` does, but gives NaN for an entry that `read` could not recover."""
        stored = self.to_stored(x)
        return stored if self.transform is None else forward(self.transform, stored)

    def log_det_jacobian(self, value: Array) -> Float[Array, " steps"] | float:
        """Returns each step's log Jacobian determinant of the inverse transform."""
        if self.transform is None:
            return 0.0
        _, log_derivatives, _ = invert(self.transform, value)
        log_derivatives = self.to_steps(log_derivatives)
        log_derivatives = jnp.where(self.exists, log_derivatives, 0)
        return self.mask_terms(log_derivatives.sum(self.layout.step_axes))

    def transforms(self) -> Transform:
        """Returns the transform with its parameters stacked along a first axis of steps."""
        event_shape = self.layout.event_shape
        return jax.tree.map(
            lambda parameter: self.to_steps(jnp.broadcast_to(parameter, event_shape)),
            self.transform,
        )

    def rows(self, prefix_rows: Array, step_rows: Array) -> Shaped[Array, "rows ..."]:
        """Joins the rows of the prefix that exist and the rows of the steps.

        If the prefix is padded, the steps move up to follow its last value. The rows that this
        frees at the end are filled by repeating the steps.
        """
        rows = jnp.concatenate([prefix_rows, step_rows])
        if self.prefix_lengths is None:
            return rows
        index = jnp.arange(len(rows))
        step_index = len(prefix_rows) + (index - self.prefix_lengths) % max(len(step_rows), 1)
        return rows[jnp.where(index < self.prefix_lengths, index, step_index)]

    def over_rows(self, fn: Callable[[Array, int], PyTree], x: Array) -> PyTree:
        """Applies `fn` to the prefix and `x` together, and returns the results for the steps.

        `fn(rows, start)` must return a result for each of `rows[start:]`.
        """
        rows = self.rows(self.history, x)
        if self.prefix_lengths is None:
            return fn(rows, len(self.history))
        return jax.tree.map(self.steps_of, fn(rows, 0))

    def steps_of(self, rows: Shaped[Array, "rows ..."]) -> Shaped[Array, "steps ..."]:
        """Selects the rows that belong to the steps."""
        return jax.lax.dynamic_slice_in_dim(rows, self.first_row, self.steps)

    def rows_to_stored(self, rows: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        """Inverts `rows` and `to_steps`: the prefix comes first, and then the flat positions.

        The padding of the prefix becomes NaN.
        """
        prefix_rows = rows[: len(self.history)]
        step_rows = self.steps_of(rows)
        is_in_prefix = per_row(jnp.arange(len(prefix_rows)) < self.first_row, prefix_rows)
        stored_rows = self.to_stored(step_rows).reshape(step_rows.shape)
        return jnp.concatenate([jnp.where(is_in_prefix, prefix_rows, jnp.nan), stored_rows])

    def replace_padding(self, step_rows: PyTree) -> PyTree:
        """Replaces the rows of the padding with copies of step 0's row.

        A NaN that is masked out after a computation still makes its gradient NaN. So the padding
        is replaced before the computation, and masked after it.
        """
        if self.lengths is None:
            return step_rows
        return jax.tree.map(
            lambda rows: jnp.where(per_row(self.in_series, rows), rows, rows[:1]), step_rows
        )

    def replace_unscored(self, step_rows: PyTree) -> PyTree:
        """Replaces the rows of the padding and of unscored steps with the first scored step's row.

        The reason is the same as for `replace_padding`. The copies pass no gradient.
        """
        if self.steps == 0 or (self.lengths is None and self.scored is None):
            return step_rows
        is_scored = self.in_series if self.scored is None else self.counted
        first_scored = 0 if self.scored is None else is_scored.argmax()

        def replace_rows(rows: Array) -> Array:
            return jnp.where(
                per_row(is_scored, rows), rows, jax.lax.stop_gradient(rows)[first_scored]
            )

        return jax.tree.map(replace_rows, step_rows)

    def mask_terms(self, terms: Float[Array, " steps"]) -> Float[Array, " steps"]:
        """Sets the terms of the steps that do not count to 0."""
        if self.lengths is None and self.observed is None and self.scored is None:
            return terms
        return jnp.where(self.counted, terms, 0.0)

    def observed_rows(self) -> Bool[Array, "rows *step"]:
        """Returns a mask of the entries of the network's rows that are neither gaps nor padding."""
        is_observed = self.rows(self._prefix_observed, self.exists)
        is_before_end = jnp.arange(len(is_observed)) < self.first_row + self.steps
        return is_observed & per_row(is_before_end, is_observed)

    def inputs(self, drawing: bool = False) -> Inputs:
        """Returns the keyword arguments of the network.

        A sampler passes `drawing=True`. It draws every step, including the gaps and the padding, so
        the network is then told only of the gaps in the prefix.
        """
        inputs = {} if self.context is None else {"context": self.context}
        if self.layout.prefix_has_gaps or (self.observed is not None and not drawing):
            series = replace(self, observed=None, lengths=None) if drawing else self
            inputs["observed"] = series.observed_rows()
        if self.covariates is None or not self.layout.network_reads_covariates:
            return inputs
        return inputs | {"covariates": self.covariate_rows(drawing)}

    def covariates_at(self, position: Array | int) -> Float[Array, " covariates"]:
        """Returns the row of covariates that the head reads at `position`.

        The padding gets the row of step 0, and a covariate that is not finite becomes 1.
        """
        assert self.covariates is not None
        step = position if self.order is None else self._steps_by_position[position]
        source_position = jnp.where(step < self.length, position, self.positions[0])
        row = self.covariates[self.layout.prefix_size + source_position]
        return jnp.where(jnp.isfinite(row), row, 1)

    def covariate_rows(self, drawing: bool = False) -> Float[Array, "rows covariates"]:
        """Returns the covariates in the order of the network's rows.

        The padding gets the covariates of step 0. When `drawing`, it keeps those that are finite.
        """
        assert self.covariates is not None
        prefix_rows, step_rows = jnp.split(self.covariates, [len(self.history)])
        if self.order is not None:
            step_rows = step_rows[self.order]
        if self.lengths is not None:
            is_usable = self.in_series[:, None] | (drawing & jnp.isfinite(step_rows))
            substitute = jnp.where(jnp.isfinite(step_rows[:1]), step_rows[:1], 0)
            step_rows = jnp.where(is_usable, step_rows, substitute)
        return self.rows(prefix_rows, step_rows)

    def validity_conditions(self) -> list[Bool[Array, ""]]:
        """Returns the conditions that the arguments must meet.

        The constructor raises an error if concrete arguments break them. It cannot check traced
        arguments, so `unless_invalid` marks the results instead.
        """
        conditions = []
        if self.lengths is not None:
            conditions.append((self.lengths >= 0) & (self.lengths <= self.steps))
        if self.prefix_lengths is not None:
            prefix_lengths = self.prefix_lengths
            conditions.append((prefix_lengths >= 0) & (prefix_lengths <= len(self.history)))
        if self.order is not None:
            is_permutation = jnp.all(self.order[self._steps_by_position] == jnp.arange(self.steps))
            conditions.append(is_permutation)
        if self.prefix is not None:
            is_in_prefix = per_row(jnp.arange(len(self.prefix)) < self.first_row, self.prefix)
            # A value must survive the conversion to the dtype of the steps and the model's scale.
            is_convertible = True if is_float(self.history) else self.history == self.prefix
            if self.transform is not None:
                _, _, is_convertible = invert(self._step_transform, self.prefix)
            is_read = is_in_prefix & self._prefix_observed
            conditions.append(jnp.all(is_convertible & ~_is_invalid(self.prefix), where=is_read))
        return conditions

    def unless_invalid(self, result: Array) -> Array:
        """Returns `result`, or NaN (for integers, -1) if one of the `validity_conditions` fails."""
        conditions = self.validity_conditions()
        if not conditions:
            return result
        return jnp.where(jnp.stack(conditions).all(), result, jnp.nan if is_float(result) else -1)

    def continuation_arguments(
        self, value: Array, is_valid: Bool[Array, " steps"], future_covariates: Array | None
    ) -> dict[str, Array]:
        """Returns the arguments of the series that follows `value`, which joins its prefix.

        In the new prefix a gap is NaN, and a step that is not valid is `_invalid_marker`.
        """
        # The prefix keeps its dtype, so that a fraction in it can still be told from a count.
        prefix = self.history if self.prefix is None else self.prefix
        x = self.to_steps(value).astype(jnp.result_type(value, prefix, self.layout.dtype, np.int8))
        x = jnp.where(per_row(is_valid, x), x, _invalid_marker(x))
        if self.observed is not None:
            x = jnp.where(self.exists, x, jnp.nan)
        arguments = {"prefix": self.rows(prefix, x)}
        if self.transform is not None:
            arguments["transform"] = jax.tree.map(lambda leaf: leaf[None], self._step_transform)
        if self.is_padded or self.order is not None:
            # Only the default order has a future. Any other order gets here only if it is traced,
            # and then an invalid length marks the forecast.
            is_default_order = jnp.all(self.positions == jnp.arange(self.steps))
            prefix_length = jnp.where(is_default_order, self.first_row + self.length, -1)
            arguments["prefix_lengths"] = self.unless_invalid(prefix_length)
        if future_covariates is not None:
            arguments["covariates"] = jnp.concatenate([self.covariate_rows(), future_covariates])
        return arguments
