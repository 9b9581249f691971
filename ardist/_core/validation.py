"""Checks the values of a distribution's arguments, and of the data that it is passed.

Only concrete values can be checked. Each public function tests once whether its inputs are
concrete, and its helpers assume that they are. For traced values, `Event` gives NaN or -inf.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpyro.distributions.transforms import AffineTransform, Transform

from .._util.arrays import Mask, batch_shape_of, is_concrete, is_float
from .._util.compat import is_eager
from .._util.elementwise import flatten_chain
from .._util.packing import unpack
from .._util.precision import lost_noise, lost_spread, refuse_lost_noise
from .._util.supports import has_mass
from .batch import Events
from .first_steps import check_start, refuse_jump_from_zero
from .gaps import gap_handling
from .layout import Layout, ValueLayout, before_end, decode_order
from .tokens import earlier_stop
from .transform_shapes import FOR_MIXED_COLUMNS, outside_range
from .values import in_support


def check_arguments(events: Events) -> None:
    """Raises on the first concrete argument that the model cannot use."""
    layout, network = events.layout, events.adapted_network
    concrete_arguments = {
        name: packed.value for name, packed in events.arguments.items() if is_concrete(packed)
    }
    traced_names = events.arguments.keys() - concrete_arguments.keys()
    order = decode_order(concrete_arguments["order"]) if "order" in concrete_arguments else None
    required_order = network.required_order(layout.prefix_size, layout.steps)
    # A required order of the wrong length is an error even if the distribution's order is traced.
    if required_order is not None and (
        "order" not in traced_names or len(required_order) != layout.steps
    ):
        _check_order(required_order, np.arange(layout.steps) if order is None else order)
    if "transform" in concrete_arguments:
        _check_transform(concrete_arguments["transform"])
        if layout.has_masses and "head" in concrete_arguments and is_eager():
            _refuse_transformed_masses(events)
    if not traced_names & {"lengths", "prefix_lengths", "order"}:
        _check_prefix_and_covariates(concrete_arguments, order, layout, network.traits.vocab_size)
    if "context" in concrete_arguments:
        _require_finite("context", np.asarray(concrete_arguments["context"]))
    if network.traits.checks_prefix and not traced_names and is_eager():
        check_start(events)


def check_digits(
    name: str,
    values: Array | np.ndarray,
    exists: Mask,
    layout: ValueLayout,
    rows: int,
    covariates: Array | np.ndarray | None = None,
) -> None:
    """Raises if JAX's precision cannot hold the noise of real `values`, or the size of counts.

    Args:
        name: The name of the argument that held the values.
        values: Events or prefixes as the user passed them, before any rounding.
        exists: A mask that is false at the padding, and broadcasts against `values`.
        layout: The layout of the distribution.
        rows: The number of rows in each series of `values`: the steps, or the size of the prefix.
        covariates: An array of shape `(..., n + rows, C)`, whose last rows belong to `values`.
    """
    if layout.dtype not in (np.float32, np.int32) or not (values.size and is_concrete(values)):
        return
    numbers = np.asarray(values, float)
    if is_concrete(exists):
        exists = np.asarray(exists)
        if not np.all(exists):
            numbers = np.where(exists, numbers, np.nan)
    if layout.is_discrete:
        if layout.dtype == np.int32:
            _refuse_large_integers(name, numbers)
        return
    if layout.has_masses:  # Such a head has counts or classes too, which have no noise to lose.
        numbers = np.where(numbers == np.round(numbers), np.nan, numbers)
    series = numbers.reshape(-1, rows, math.prod(layout.step_shape))
    regressors = None
    if covariates is not None and covariates.shape[-2] >= rows and is_concrete(covariates):
        series = series.reshape(
            *batch_shape_of(numbers, len(layout.event_shape)), *series.shape[1:]
        )
        regressors = np.asarray(covariates)[..., -rows:, :]
    refuse_lost_noise(f"`{name}`", lost_noise(series, regressors))


def check_digits_of_inputs(name: str, rows: Array | np.ndarray) -> None:
    """Raises if float32 cannot tell the values in a column of `(..., rows, C)` inputs apart."""
    if rows.ndim > 1 and rows.size and is_concrete(rows):
        refuse_lost_noise(f"`{name}`", lost_spread(np.asarray(rows).reshape(-1, *rows.shape[-2:])))


def check_values(
    name: str,
    value: Array,
    events: Events,
    *,
    is_read: Mask | bool = True,
    allows_nan: bool = False,
    column_names: tuple[str, ...] | None = None,
) -> None:
    """Raises on a NaN that is not a gap, and on a value outside the support that later steps read.

    Args:
        name: The name of the argument that held the values.
        value: Events of shape `(..., *event_shape)`.
        events: The distribution's arguments.
        is_read: A mask of the positions at which the values must be in the support. Unless
            `allows_nan` is true, the values of unscored steps must be in the support too.
        allows_nan: Whether the caller deals with any NaN itself.
        column_names: The names of a table's columns, for the error message.
    """
    exists = events.exists
    if not is_concrete(value, exists, is_read, events.scored):
        return
    values = np.asarray(value)
    step_axes = events.layout.step_axes
    if not allows_nan:
        if events.scored is not None:
            refuse_unscored_gaps(name, (np.isnan(values) & exists).any(step_axes), events)
        if is_float(values) and (num_nan := (np.isnan(values) & exists).sum()):
            raise ValueError(
                f"`{name}` holds {num_nan} NaN. {gap_handling(events).value} For padding at the "
                "end, pass `lengths=`."
            )
    is_unscored = ~events.scored_mask
    if allows_nan:  # The mask then requires nothing, but its batch axes must still be kept.
        is_unscored = np.zeros(is_unscored.shape, bool)
    must_be_valid = exists.any(step_axes) & (np.asarray(is_read) | is_unscored)
    if must_be_valid.any() and (is_in_support := in_support(value, events)) is not None:
        _refuse_values_after_stop(name, values, must_be_valid, events)
        _refuse_values_outside(name, values, must_be_valid & ~is_in_support, events, column_names)


def refuse_unscored_gaps(name: str, is_gap: Mask, events: Events) -> None:
    """Raises if a step that is not scored is a gap, since the model says nothing of its value."""
    if not is_concrete(events.scored):
        return
    indices = np.argwhere(is_gap & ~events.scored_mask)
    if indices.size:
        raise ValueError(
            f"`{name}` lacks the value at {tuple(indices[0].tolist())}, where `scored` is false. "
            "Later steps still read it. Fill in any value that the head allows, and let a "
            "covariate tell the network to skip it. Or score that step, and leave it as a gap for "
            "`ardist.observe`."
        )


def check_first_values(name: str, value: Array, events: Events) -> None:
    """Raises if the network would mistake the jump from its lags of zero to `value` for noise."""
    layout = events.layout
    transform = unpack(events.aligned().transform)
    start_error = events.adapted_network.start_error(layout.prefix_size)
    if not start_error or layout.has_masses or events.order is not None or layout.steps < 3:
        return
    exists = events.exists
    if not is_concrete(value, transform, exists):
        return
    with jax.ensure_compile_time_eval():
        values = np.asarray(value if transform is None else transform.inv(value), float)
    values = np.where(exists & np.isfinite(values), values, np.nan)
    series = values.reshape(-1, layout.steps, math.prod(layout.step_shape))
    refuse_jump_from_zero(name, series, start_error, events)


def _check_prefix_and_covariates(
    arguments: dict[str, PyTree], order: Array | None, layout: Layout, vocab_size: int | None
) -> None:
    """Checks the prefix and the covariates in the concrete `arguments`, except for any padding."""
    is_in_prefix = before_end(layout.prefix_size, arguments.get("prefix_lengths"))
    prefix_values = np.zeros(0)
    if "prefix" in arguments:
        prefix = arguments["prefix"]
        prefix_values = _select_rows(np.asarray(prefix), is_in_prefix, len(layout.step_shape))
        _check_prefix(prefix_values, layout)
        if "transform" in arguments:
            _check_scale_of_prefix(prefix, is_in_prefix, arguments["transform"], layout)
    if "covariates" in arguments and not layout.covariates_have_gaps:
        is_in_series = before_end(layout.steps, arguments.get("lengths"), order)
        covariates = np.asarray(arguments["covariates"])
        prefix_rows, step_rows = np.split(covariates, [layout.prefix_size], -2)
        _require_finite("covariates", _select_rows(prefix_rows, is_in_prefix, 1))
        _require_finite("covariates", _select_rows(step_rows, is_in_series, 1))
    if vocab_size is not None:
        _check_vocabulary(prefix_values, layout, vocab_size)


def _refuse_large_integers(name: str, values: np.ndarray) -> None:
    large_values = values[np.isfinite(values) & (np.abs(values) >= 2.0**31)]
    if large_values.size:
        raise ValueError(
            f"`{name}` holds {large_values[0]:.0f}, which does not fit in int32. "
            "Call `numpyro.enable_x64()` first."
        )


def _select_rows(values: np.ndarray, row_mask: Mask, row_rank: int) -> np.ndarray:
    """Returns the entries of the rows where `row_mask` is true, as a flat array."""
    row_mask = row_mask.reshape(row_mask.shape + (1,) * row_rank)
    values, entry_mask = np.broadcast_arrays(values, row_mask)
    return values[entry_mask]


def _require_finite(name: str, values: np.ndarray) -> None:
    bad_values = values[~np.isfinite(values)]
    if bad_values.size:
        raise ValueError(
            f"`{name}` must be finite, but holds {bad_values[0]}. Fill the gap, or mark padding at "
            "the end with `lengths=` or `prefix_lengths=`."
        )


def _check_order(required_order: tuple[int, ...], order: Array | np.ndarray) -> None:
    if len(required_order) != order.shape[-1] or np.any(order != required_order):
        raise ValueError(
            f"The network is causal under the order {np.array(required_order)}, but the "
            f"distribution's is {order}. Pass the same `order` to both."
        )


def _check_transform(transform: Transform) -> None:
    """Raises if a parameter of `transform` is NaN, or if an affine scale in it is 0."""
    for parameter in map(np.asarray, jax.tree.leaves(transform)):
        if np.isnan(parameter).any():
            raise ValueError(
                f"A parameter of `transform` is NaN: {parameter.squeeze()}. For data with gaps, "
                "use `np.nanmean`."
            )
    for link in flatten_chain(transform):
        if not isinstance(link, AffineTransform):
            continue
        zero_indices = np.argwhere(np.asarray(link.scale) == 0)
        if zero_indices.size:
            raise ValueError(
                f"The scale of `transform` is 0 at {tuple(zero_indices[0].tolist())}. If that is "
                "the sd of a constant column, drop the column."
            )


def _refuse_transformed_masses(events: Events) -> None:
    """Raises if the affine transform of a mixed table changes a column that has point masses."""
    affine = unpack(events.aligned().transform)
    has_masses = has_mass(events.step_support, 0)
    indices = np.argwhere(has_masses & ((affine.loc != 0) | (affine.scale != 1)))
    if indices.size:
        raise ValueError(
            f"`transform` moves position {indices[0, -1]}, where some values have a mass."
            + FOR_MIXED_COLUMNS
        )


def _check_prefix(values: np.ndarray, layout: Layout) -> None:
    if layout.prefix_has_gaps:
        values = values[~np.isnan(values)]
    _require_finite("prefix", values)
    if jnp.issubdtype(layout.dtype, jnp.floating):
        return
    fractions = values[values % 1 != 0]
    if fractions.size:
        raise ValueError(
            f"The head is discrete, so `prefix` must hold integers, not {fractions[0]}."
        )


def _check_scale_of_prefix(
    prefix: Array, is_in_prefix: Mask, transform: Transform, layout: Layout
) -> None:
    """Raises if the prefix holds a value outside the range of `transform`."""
    is_outside = outside_range(transform, prefix, layout)
    bad_or_nan = np.where(is_outside, np.asarray(prefix), np.nan)
    bad_or_nan = _select_rows(bad_or_nan, is_in_prefix, len(layout.step_shape))
    bad_values = bad_or_nan[~np.isnan(bad_or_nan)]
    if bad_values.size:
        raise ValueError(
            f"`prefix` holds {bad_values[0]}, which `transform` cannot give. Like all values, it "
            "must be on the data's scale."
        )


def _check_vocabulary(prefix: np.ndarray, layout: Layout, vocab_size: int) -> None:
    """Raises if the prefix or the head can give a value that the network cannot look up."""
    rule = f"The network reads the integers 0..{vocab_size - 1} (its `vocab_size` is {vocab_size})"
    bad_values = prefix[(prefix < 0) | (prefix >= vocab_size)]
    if bad_values.size:
        raise ValueError(f"{rule}, but `prefix` holds {bad_values[0]}.")
    if not layout.is_discrete:
        raise ValueError(f"{rule}, but the head is continuous. Use a discrete head.")
    support = None if layout.support is None else layout.support.tree
    upper_bound = getattr(support, "upper_bound", 0)
    if upper_bound >= vocab_size:
        raise ValueError(f"{rule}, but the head gives values up to {upper_bound}.")


def _refuse_values_after_stop(
    name: str, values: np.ndarray, must_be_valid: Mask, events: Events
) -> None:
    """Raises if a sequence holds anything but its stop token after it has stopped."""
    if not events.layout.stop_tokens or not is_concrete(events.stopped_with):
        return
    stops = earlier_stop(values, events.layout, unpack(events.aligned().stopped_with))
    is_stray = (stops >= 0) & (values != stops) & must_be_valid
    if is_stray.any():
        index = tuple(np.argwhere(is_stray)[0].tolist())
        value = np.broadcast_to(values, is_stray.shape)[index]
        stop_token = np.broadcast_to(stops, is_stray.shape)[index]
        raise ValueError(
            f"`{name}` holds {value} at {index}, after the stop token, which is outside the "
            f"support. Pad that sequence with {stop_token}."
        )


def _refuse_values_outside(
    name: str,
    values: np.ndarray,
    is_outside: Mask,
    events: Events,
    column_names: tuple[str, ...] | None,
) -> None:
    """Raises on the first position at which `is_outside` says that a value leaves the support."""
    if not is_outside.any():
        return
    layout = events.layout
    index = tuple(np.argwhere(is_outside)[0].tolist())
    value = np.broadcast_to(values, is_outside.shape + layout.step_shape)[index]
    support_text = "" if layout.support is None else f" {layout.support.tree}"
    if events.transform is not None:
        support_text += " under the `transform`"
    column_text = ""
    if column_names and not layout.step_shape:
        column_text = f", in the column {column_names[index[-1]]!r}"
    if not np.broadcast_to(events.scored_mask, is_outside.shape)[index]:
        fix = "That step is not scored, but later steps read it. Fill in a value that is inside."
    elif column_text and events.adapted_head.traits.num_positions:
        fix = "Correct it, make it missing, or give `tabular` wider `bounds` or another kind."
    elif events.transform is not None:
        fix = "Correct it, make it a gap, or use a `transform` that can reach it."
    else:
        fix = "Correct it, use a head that allows it, or mark padding with `lengths=`."
    raise ValueError(
        f"`{name}` holds {value} at {index}{column_text}, which is outside the head's "
        f"support{support_text}. {fix}"
    )
