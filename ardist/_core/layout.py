"""One series: its values, which of them exist and count, and where they are stored.

    stored value --read--> steps --rows--> [prefix that exists | steps | padding]

Arrays named `value` are as the user has them: in stored position, and on the data's scale. Those
named `x` are in the order of generation, and on the model's scale.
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
    """The shape and the kind of one event's values, whatever distribution they have."""

    position_shape: Shape
    step_shape: Shape
    dtype: np.dtype
    is_discrete: bool
    has_masses: bool  # whether some values have a mass and no density, as integers do

    @property
    def steps(self) -> int:
        return math.prod(self.position_shape)

    @property
    def step_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.step_shape), 0))

    @property
    def event_shape(self) -> Shape:
        return self.position_shape + self.step_shape


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout(ValueLayout):
    """The shapes, dtypes and other static facts of one autoregressive event."""

    prefix_size: int  # its rows, with any padding
    outputs: Skeleton  # the shapes and dtypes of one row
    noise: Noise | None
    support: Skeleton | None  # of one step; None if it holds arrays
    support_moves: bool  # whether it depends on the outputs; `support` is then an outer bound
    has_density: bool
    has_rsample: bool
    has_sampler: bool
    uses_position: bool
    stop_token: int | tuple[int, ...] | None = None  # as it was given
    is_constrained: bool = False  # whether the head holds an automaton
    head_reads_covariates: bool = False
    network_reads_covariates: bool = True  # if there are any
    prefix_has_gaps: bool = False  # also true if the prefix is traced, and so might have some
    # Bounds on the gaps of any one series, as a `TimeSeries` counted them before it was traced.
    most_prefix_gaps: int | None = None
    most_gaps: int | None = None
    covariates_have_gaps: bool = False  # whether they may be NaN where the value is a gap
    in_float64: bool = False  # whether it is computed in float64, though its arrays are float32

    def widened(self) -> Layout:
        """The layout with float64 in place of float32."""

        def widen(dtype: np.dtype) -> np.dtype:
            return np.dtype(float) if dtype == np.float32 else dtype

        rows = jax.tree.map(lambda row: row.update(dtype=widen(row.dtype)), self.outputs.tree)
        return replace(self, dtype=widen(self.dtype), outputs=Skeleton(rows), in_float64=True)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        given = self.stop_token
        return () if given is None else given if isinstance(given, tuple) else (given,)

    def require_sampler(self) -> None:
        if not self.has_sampler:
            raise NotImplementedError(
                "This call needs draws, but the head's distribution has no `sample` method. Add "
                "one. Without it, the model can still be scored, fitted and compared."
            )

    @property
    def is_restricted(self) -> bool:
        return self.stop_token is not None or self.is_constrained


def encode_order(order: Int[Array, "*batch steps"]) -> Float[Array, "*batch steps"]:
    """An order as it is held in the distribution; NaN if a traced one is no permutation.

    It is data, so that a new order compiles nothing. It is floats, because `jax.grad` refuses a
    distribution that holds integers. Only the floats' ratios matter, so that an optimiser's
    weight decay on the whole distribution leaves the order as it is.
    """
    if is_concrete(order):
        return jax.device_put(np.asarray(order, default_float()) + 1)
    is_permutation = (order.sort() == jnp.arange(order.shape[-1])).all(-1, keepdims=True)
    return jnp.where(is_permutation, order + 1.0, jnp.nan)


def decode_order(code: Float[Array, "*batch steps"]) -> Int[Array, "*batch steps"]:
    numbers = np.asarray(code) if is_concrete(code) else jax.lax.stop_gradient(code)
    with np.errstate(invalid="ignore"):
        unit = numbers.max(-1, keepdims=True, initial=0) / max(numbers.shape[-1], 1)
        return (numbers / unit - 1).round().astype(np.int32)  # type: ignore[return-value]


def before_end(
    size: int, lengths: Int[Array, "*batch"] | None, order: Int[Array, "*batch size"] | None = None
) -> Mask:
    """Which of `size` stored positions are not padding. It is concrete if they are."""
    if lengths is None:
        return np.ones(size, bool)
    lengths = np.asarray(lengths) if is_concrete(lengths) else lengths  # type: ignore[assignment]
    return lengths[..., None] > (np.arange(size) if order is None else order.argsort(-1))


def _invalid_marker(like: Array) -> float | int:
    """The number that stands for an invalid value in a prefix, where NaN means a gap."""
    return jnp.inf if is_float(like) else jnp.iinfo(like.dtype).min


def _is_invalid(values: Array) -> Array | bool:
    if is_float(values):
        return ~jnp.isfinite(values)
    return values == _invalid_marker(values) if values.dtype.kind == "i" else np.False_  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class Series:
    """The arguments of one event, with no batch axes."""

    layout: Layout
    order: Int[Array, " steps"] | None = None
    prefix: Shaped[Array, "n *step"] | None = None
    covariates: Float[Array, "rows covariates"] | None = None
    context: Float[Array, " context"] | None = None
    lengths: Int[Array, ""] | None = None
    prefix_lengths: Int[Array, ""] | None = None
    observed: Bool[Array, "*event"] | None = None
    scored: Bool[Array, "*positions"] | None = None
    stopped_with: Int[Array, ""] | None = None  # the token that ended it before step 0, or -1
    transform: Transform | None = None  # whose parameters each have all the axes of an event

    @property
    def steps(self) -> int:
        return self.layout.steps

    @property
    def positions(self) -> Int[Array, " steps"]:
        """Where each step is stored."""
        return jnp.arange(self.steps) if self.order is None else self.order

    @property
    def _steps_by_position(self) -> Int[Array, " steps"]:
        return jnp.zeros(self.steps, int).at[self.positions].set(jnp.arange(self.steps))

    @property
    def history(self) -> Shaped[Array, "n *step"]:
        """The prefix, in the dtype of the steps."""
        if self.prefix is None:
            return jnp.zeros((0, *self.layout.step_shape), self.layout.dtype)
        known = (
            self.prefix if self.transform is None else invert(self._step_transform, self.prefix)[0]
        )
        known = jnp.where(self._prefix_observed, known, 0) if self.layout.prefix_has_gaps else known
        return known.astype(self.layout.dtype)

    @property
    def _step_transform(self) -> Transform:
        """For rows outside the event, which need a transform that is the same at every position."""
        first = (0,) * len(self.layout.position_shape)
        return jax.tree.map(lambda parameter: parameter[first], self.transform)

    @property
    def _prefix_observed(self) -> Bool[Array, "n *step"]:
        if self.prefix is None or not self.layout.prefix_has_gaps:
            return jnp.ones(self.history.shape, bool)
        return ~jnp.isnan(self.prefix)

    @property
    def first_row(self) -> Int[Array, ""] | int:
        """The row of step 0."""
        return len(self.history) if self.prefix_lengths is None else self.prefix_lengths

    @property
    def is_padded(self) -> bool:
        return self.lengths is not None or self.prefix_lengths is not None

    @property
    def length(self) -> Int[Array, ""] | int:
        """How many steps come before the padding."""
        return self.steps if self.lengths is None else self.lengths

    @property
    def in_series(self) -> Bool[Array, " steps"]:
        """Which steps are not padding."""
        return jnp.arange(self.steps) < self.length

    @property
    def exists(self) -> Bool[Array, "steps *step"]:
        """Which entries are neither padding nor gaps."""
        everywhere = jnp.ones((self.steps, *self.layout.step_shape), bool)
        seen = everywhere if self.observed is None else self.to_steps(self.observed)
        return seen & per_row(self.in_series, seen)

    @property
    def has_value(self) -> Bool[Array, " steps"]:
        """Which steps have an entry that exists."""
        return self.in_series if self.observed is None else self.exists.any(self.layout.step_axes)

    @property
    def counted(self) -> Bool[Array, " steps"]:
        """Which steps have a term."""
        if self.scored is None:
            return self.has_value
        return self.has_value & self.to_steps(self.scored)

    def to_steps(self, value: Shaped[Array, "..."]) -> Shaped[Array, "steps ..."]:
        x = value.reshape(self.steps, *value.shape[len(self.layout.position_shape) :])
        return x if self.order is None else x[self.order]

    def to_stored(self, x: Shaped[Array, "steps ..."]) -> Shaped[Array, "..."]:
        x = x if self.order is None else x[self._steps_by_position]
        return x.reshape(self.layout.position_shape + x.shape[1:])

    def read(self, value: Array) -> Shaped[Array, "steps *step"]:
        """A stored value as steps on the model's scale; NaN outside the transform's range."""
        if self.transform is None:
            return self.to_steps(value)
        x, _, exists = invert(self.transform, value)
        return self.to_steps(jnp.where(exists, x, jnp.nan))

    def written(self, x: Shaped[Array, "steps *step"]) -> Array:
        """Undoes `read`."""
        return self.to_stored(x) if self.transform is None else self.transform(self.to_stored(x))

    def drawn(self, x: Shaped[Array, "steps *step"]) -> Array:
        """`written`, with NaN for a draw that the transform would not give back."""
        stored = self.to_stored(x)
        return stored if self.transform is None else forward(self.transform, stored)

    def log_det_jacobian(self, value: Array) -> Float[Array, " steps"] | float:
        """For each step, the log Jacobian determinant of the inverse transform."""
        if self.transform is None:
            return 0.0
        by_entry = self.to_steps(invert(self.transform, value)[1])
        return self.masked(jnp.where(self.exists, by_entry, 0).sum(self.layout.step_axes))

    def transforms(self) -> Transform:
        """The transform of each step, with its parameters stacked along a first axis."""
        shape = self.layout.event_shape
        return jax.tree.map(lambda a: self.to_steps(jnp.broadcast_to(a, shape)), self.transform)

    def rows(self, before: Array, during: Array) -> Shaped[Array, "rows ..."]:
        """The prefix's rows and then the steps'. After a short prefix, the steps repeat."""
        rows = jnp.concatenate([before, during])
        if self.prefix_lengths is None:
            return rows
        index = jnp.arange(len(rows))
        later = len(before) + (index - self.prefix_lengths) % max(len(during), 1)
        return rows[jnp.where(index < self.prefix_lengths, index, later)]

    def over_rows(self, fn: Callable[[Array, int], PyTree], x: Array) -> PyTree:
        """The results of `fn(rows, first)` at the steps. `fn` starts at the row `first`."""
        rows = self.rows(self.history, x)
        if self.prefix_lengths is None:
            return fn(rows, len(self.history))
        return jax.tree.map(self.steps_of, fn(rows, 0))

    def steps_of(self, rows: Shaped[Array, "rows ..."]) -> Shaped[Array, "steps ..."]:
        return jax.lax.dynamic_slice_in_dim(rows, self.first_row, self.steps)

    def as_given(self, rows: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        """Undoes `rows` and `to_steps`, with NaN where the prefix does not exist."""
        before, during = rows[: len(self.history)], self.steps_of(rows)
        exists = per_row(jnp.arange(len(before)) < self.first_row, before)
        stored = self.to_stored(during).reshape(during.shape)
        return jnp.concatenate([jnp.where(exists, before, jnp.nan), stored])

    def unpadded(self, by_step: PyTree) -> PyTree:
        """Replaces the padding with copies of step 0.

        A NaN that is masked out after a computation still makes its gradient NaN. So the padding
        is replaced before the computation, and masked after it.
        """
        if self.lengths is None:
            return by_step
        return jax.tree.map(lambda a: jnp.where(per_row(self.in_series, a), a, a[:1]), by_step)

    def for_scoring(self, by_step: PyTree) -> PyTree:
        """`unpadded`, in which a step that counts stands in for those that are not scored too."""
        if self.steps == 0 or (self.lengths is None and self.scored is None):
            return by_step
        is_kept = self.in_series if self.scored is None else self.counted
        first = 0 if self.scored is None else is_kept.argmax()

        def replaced(rows: Array) -> Array:
            return jnp.where(per_row(is_kept, rows), rows, jax.lax.stop_gradient(rows)[first])

        return jax.tree.map(replaced, by_step)

    def masked(self, terms: Float[Array, " steps"]) -> Float[Array, " steps"]:
        """Sets the terms of the steps that do not count to 0."""
        if self.lengths is None and self.observed is None and self.scored is None:
            return terms
        return jnp.where(self.counted, terms, 0.0)

    def observed_rows(self) -> Bool[Array, "rows *step"]:
        flags = self.rows(self._prefix_observed, self.exists)
        return flags & per_row(jnp.arange(len(flags)) < self.first_row + self.steps, flags)

    def inputs(self, drawing: bool = False) -> Inputs:
        """The network's keyword arguments. Draws fill every step: the gaps and the padding too."""
        inputs = {} if self.context is None else {"context": self.context}
        if self.layout.prefix_has_gaps or (self.observed is not None and not drawing):
            whole = replace(self, observed=None, lengths=None)
            inputs["observed"] = (whole if drawing else self).observed_rows()
        if self.covariates is None or not self.layout.network_reads_covariates:
            return inputs
        return inputs | {"covariates": self.covariate_rows(drawing)}

    def covariates_at(self, position: Array | int) -> Float[Array, " covariates"]:
        """One step's row, for the head. Step 0's stands in for the padding's."""
        assert self.covariates is not None
        step = position if self.order is None else self._steps_by_position[position]
        own = jnp.where(step < self.length, position, self.positions[0])
        row = self.covariates[self.layout.prefix_size + own]
        return jnp.where(jnp.isfinite(row), row, 1)

    def covariate_rows(self, drawing: bool = False) -> Float[Array, "rows covariates"]:
        assert self.covariates is not None
        before, during = jnp.split(self.covariates, [len(self.history)])
        during = during if self.order is None else during[self.order]
        if self.lengths is not None:
            kept = self.in_series[:, None] | (drawing & jnp.isfinite(during))
            during = jnp.where(kept, during, jnp.where(jnp.isfinite(during[:1]), during[:1], 0))
        return self.rows(before, during)

    def conditions(self) -> list[Bool[Array, ""]]:
        """What must hold of the arguments, which could not be checked if they were traced."""
        valid = []
        if self.lengths is not None:
            valid.append((self.lengths >= 0) & (self.lengths <= self.steps))
        if self.prefix_lengths is not None:
            valid.append((self.prefix_lengths >= 0) & (self.prefix_lengths <= len(self.history)))
        if self.order is not None:
            valid.append(jnp.all(self.order[self._steps_by_position] == jnp.arange(self.steps)))
        if self.prefix is not None:
            exists = per_row(jnp.arange(len(self.prefix)) < self.first_row, self.prefix)
            is_whole = is_float(self.history) or self.history == self.prefix
            if self.transform is not None:
                is_whole = invert(self._step_transform, self.prefix)[2]
            is_read = exists & self._prefix_observed
            valid.append(jnp.all(is_whole & ~_is_invalid(self.prefix), where=is_read))
        return valid

    def unless_invalid(self, result: Array) -> Array:
        """`result`, or NaN (for integers, -1) if one of the `conditions` fails."""
        if not (valid := self.conditions()):
            return result
        return jnp.where(jnp.stack(valid).all(), result, jnp.nan if is_float(result) else -1)

    def after(
        self, value: Array, valid: Bool[Array, " steps"], covariates: Array | None
    ) -> dict[str, Array]:
        """The arguments of the series that follows `value`, given its own rows of covariates."""
        # The prefix keeps its own dtype, so that a fraction in it is still seen not to be a count.
        before = self.history if self.prefix is None else self.prefix
        x = self.to_steps(value).astype(jnp.result_type(value, before, self.layout.dtype, np.int8))
        x = jnp.where(per_row(valid, x), x, _invalid_marker(x))
        x = x if self.observed is None else jnp.where(self.exists, x, jnp.nan)
        arguments = {"prefix": self.rows(before, x)}
        if self.transform is not None:
            arguments["transform"] = jax.tree.map(lambda a: a[None], self._step_transform)
        if self.is_padded or self.order is not None:
            # Only the default order has a future. Another one is here only if it is traced.
            in_order = jnp.all(self.positions == jnp.arange(self.steps))
            total = jnp.where(in_order, self.first_row + self.length, -1)
            arguments["prefix_lengths"] = self.unless_invalid(total)
        if covariates is not None:
            arguments["covariates"] = jnp.concatenate([self.covariate_rows(), covariates])
        return arguments
