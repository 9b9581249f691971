"""Checks the values of a distribution's arguments, and of the data that it is given.

Only concrete values can be checked. Each public function asks that once, and its helpers get NumPy
arrays. What is traced is left to `Event`, which gives NaN or -inf for it.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform, Transform

from .._util.arrays import Mask, is_concrete, is_float, leading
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
    known = {name: packed.value for name, packed in events.arguments.items() if is_concrete(packed)}
    traced = events.arguments.keys() - known.keys()
    order = decode_order(known["order"]) if "order" in known else None
    required = network.required_order(layout.prefix_size, layout.steps)
    if required is not None and ("order" not in traced or len(required) != layout.steps):
        _check_order(required, np.arange(layout.steps) if order is None else order)
    if "transform" in known:
        _check_transform(known["transform"])
        if layout.has_masses and "head" in known and is_eager():
            _refuse_moved_integers(events)
    if not traced & {"lengths", "prefix_lengths", "order"}:
        _check_rows(known, order, layout, network.traits.vocab_size)
    if "context" in known:
        _require_finite("context", np.asarray(known["context"]))
    if network.traits.checks_prefix and not traced and is_eager():
        check_start(events)


def check_digits(
    name: str,
    values: Array | np.ndarray,
    exists: Mask,
    layout: ValueLayout,
    rows: int,
    covariates: Array | np.ndarray | None = None,
) -> None:
    """Raises if JAX's precision cannot hold `values`: the noise of reals, or the size of counts.

    Args:
        name: The argument that held the values.
        values: Events of so many `rows`, as the user gave them, before any rounding.
        exists: Which of them are no padding. It broadcasts against them.
        layout: That of the distribution.
        rows: The steps of an event, or the size of a prefix.
        covariates: `(..., n + rows, C)`, whose last rows are those of the values.
    """
    if layout.dtype not in (np.float32, np.int32) or not (values.size and is_concrete(values)):
        return
    numbers = np.asarray(values, float)
    if is_concrete(exists) and not np.all(exists := np.asarray(exists)):
        numbers = np.where(exists, numbers, np.nan)
    if layout.is_discrete:
        return _refuse_large_integers(name, numbers) if layout.dtype == np.int32 else None
    if layout.has_masses:  # Beside its real numbers, such a head has counts or classes.
        numbers = np.where(numbers == np.round(numbers), np.nan, numbers)
    events, inputs = numbers.reshape(-1, rows, math.prod(layout.step_shape)), None
    if covariates is not None and covariates.shape[-2] >= rows and is_concrete(covariates):
        events = events.reshape(*leading(numbers, len(layout.event_shape)), *events.shape[1:])
        inputs = np.asarray(covariates)[..., -rows:, :]
    refuse_lost_noise(f"`{name}`", lost_noise(events, inputs))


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
    """Raises on a NaN that is no gap, and on a value outside the support that later steps read.

    Args:
        name: The argument that held the values.
        value: `(..., *event_shape)`.
        events: The distribution's arguments.
        is_read: The positions at which the values must be in the support.
        allows_nan: Whether the caller deals with any NaN itself.
        column_names: Those of a table's positions.
    """
    if not is_concrete(value, exists := events.exists, is_read, events.scored):
        return
    values, is_unscored = np.asarray(value), ~events.asks_for_terms
    if events.scored is not None and not allows_nan:
        refuse_unscored_gaps(name, (np.isnan(values) & exists).any(events.layout.step_axes), events)
    if is_float(values) and not allows_nan and (count := (np.isnan(values) & exists).sum()):
        raise ValueError(
            f"`{name}` holds {count} NaN. {gap_handling(events).value} For padding at the end, "
            "pass `lengths=`."
        )
    must_be_valid = exists.any(events.layout.step_axes) & (
        np.asarray(is_read) | is_unscored * (not allows_nan)
    )
    if must_be_valid.any() and (inside := in_support(value, events)) is not None:
        _refuse_values_after_stop(name, values, must_be_valid, events)
        _refuse_values_outside(name, values, must_be_valid & ~inside, events, column_names)


def refuse_unscored_gaps(name: str, is_gap: Mask, events: Events) -> None:
    """The model says nothing of a step that it does not score, so its value must be known."""
    if is_concrete(events.scored) and (found := np.argwhere(is_gap & ~events.asks_for_terms)).size:
        raise ValueError(
            f"`{name}` lacks the value at {tuple(found[0].tolist())}, where `scored` is false. "
            "Later steps still read it. Fill in any value that the head allows, and let a "
            "covariate tell the network to skip it. Or score that step, and leave it as a gap for "
            "`ardist.observe`."
        )


def check_first_values(name: str, value: Array, events: Events) -> None:
    """Raises if the network would take the jump from its lags of zero for an error."""
    layout, transform = events.layout, unpack(events.aligned().transform)
    share = events.adapted_network.start_error(layout.prefix_size)
    if not share or layout.has_masses or events.order is not None or layout.steps < 3:
        return
    if not is_concrete(value, transform, exists := events.exists):
        return
    with jax.ensure_compile_time_eval():
        values = np.asarray(value if transform is None else transform.inv(value), float)
    values = np.where(exists & np.isfinite(values), values, np.nan)
    series = values.reshape(-1, layout.steps, math.prod(layout.step_shape))
    refuse_jump_from_zero(name, series, share, events)


def _check_rows(known: dict[str, Any], order: Any, layout: Layout, vocab_size: int | None) -> None:
    """Checks those rows of the prefix and of the covariates that are no padding."""
    in_prefix = before_end(layout.prefix_size, known.get("prefix_lengths"))
    prefix_values = np.zeros(0)
    if "prefix" in known:
        prefix_values = _selected(np.asarray(known["prefix"]), in_prefix, len(layout.step_shape))
        _check_prefix(prefix_values, layout)
    if "prefix" in known and "transform" in known:
        _check_scale_of_prefix(known["prefix"], in_prefix, known["transform"], layout)
    if "covariates" in known and not layout.covariates_have_gaps:
        in_series = before_end(layout.steps, known.get("lengths"), order)
        before, during = np.split(np.asarray(known["covariates"]), [layout.prefix_size], -2)
        _require_finite("covariates", _selected(before, in_prefix, 1))
        _require_finite("covariates", _selected(during, in_series, 1))
    if vocab_size is not None:
        _check_vocabulary(prefix_values, layout, vocab_size)


def _refuse_large_integers(name: str, values: np.ndarray) -> None:
    if (large := values[np.isfinite(values) & (np.abs(values) >= 2.0**31)]).size:
        raise ValueError(
            f"`{name}` holds {large[0]:.0f}, which does not fit in int32. "
            "Call `numpyro.enable_x64()` first."
        )


def _selected(values: np.ndarray, rows: Mask, step_rank: int) -> np.ndarray:
    """The entries of the chosen rows, flat."""
    values, rows = np.broadcast_arrays(values, rows.reshape(rows.shape + (1,) * step_rank))
    return values[rows]


def _require_finite(name: str, values: np.ndarray) -> None:
    if (bad := values[~np.isfinite(values)]).size:
        raise ValueError(
            f"`{name}` must be finite, but holds {bad[0]}. Fill the gap, or mark padding at "
            "the end with `lengths=` or `prefix_lengths=`."
        )


def _check_order(required: tuple[int, ...], order: Any) -> None:
    if len(required) != order.shape[-1] or (order != required).any():
        raise ValueError(
            f"The network is causal under the order {np.array(required)}, but the "
            f"distribution's is {order}. Pass the same `order` to both."
        )


def _check_transform(transform: Transform) -> None:
    for parameter in map(np.asarray, jax.tree.leaves(transform)):
        if np.isnan(parameter).any():
            raise ValueError(
                f"A parameter of `transform` is NaN: {parameter.squeeze()}. For data with gaps, "
                "use `np.nanmean`."
            )
    for scale in (
        link.scale for link in flatten_chain(transform) if isinstance(link, AffineTransform)
    ):
        if (zeros := np.argwhere(np.asarray(scale) == 0)).size:
            raise ValueError(
                f"The scale of `transform` is 0 at {tuple(zeros[0].tolist())}. If that is the sd "
                "of a constant column, drop the column."
            )


def _refuse_moved_integers(events: Events) -> None:
    """Where only some columns are discrete, the transform must leave those as they are."""
    affine, is_discrete = unpack(events.aligned().transform), has_mass(events.step_support, 0)
    if (moved := np.argwhere(is_discrete & ((affine.loc != 0) | (affine.scale != 1)))).size:
        raise ValueError(
            f"`transform` moves position {moved[0, -1]}, where some values have a mass."
            + FOR_MIXED_COLUMNS
        )


def _check_prefix(values: np.ndarray, layout: Layout) -> None:
    values = values[~np.isnan(values)] if layout.prefix_has_gaps else values
    _require_finite("prefix", values)
    if not jnp.issubdtype(layout.dtype, jnp.floating) and (bad := values[values % 1 != 0]).size:
        raise ValueError(f"The head is discrete, so `prefix` must hold integers, not {bad[0]}.")


def _check_scale_of_prefix(
    prefix: Array, exists: Mask, transform: Transform, layout: Layout
) -> None:
    outside = np.where(outside_range(transform, prefix, layout), np.asarray(prefix), np.nan)
    outside = _selected(outside, exists, len(layout.step_shape))
    if (bad := outside[~np.isnan(outside)]).size:
        raise ValueError(
            f"`prefix` holds {bad[0]}, which `transform` cannot give. Like all values, it must be "
            "on the data's scale."
        )


def _check_vocabulary(prefix: np.ndarray, layout: Layout, size: int) -> None:
    reads = f"The network reads the integers 0..{size - 1} (its `vocab_size` is {size})"
    if (bad := prefix[(prefix < 0) | (prefix >= size)]).size:
        raise ValueError(f"{reads}, but `prefix` holds {bad[0]}.")
    if not layout.is_discrete:
        raise ValueError(f"{reads}, but the head is continuous. Use a discrete head.")
    support = None if layout.support is None else layout.support.tree
    if (largest := getattr(support, "upper_bound", 0)) >= size:
        raise ValueError(f"{reads}, but the head gives values up to {largest}.")


def _refuse_values_after_stop(
    name: str, values: np.ndarray, must_be_valid: Mask, events: Events
) -> None:
    if not events.layout.stop_tokens or not is_concrete(events.stopped_with):
        return
    stops = earlier_stop(values, events.layout, unpack(events.aligned().stopped_with))
    if (is_stray := (stops >= 0) & (values != stops) & must_be_valid).any():
        index = tuple(np.argwhere(is_stray)[0].tolist())
        value, stop = (np.broadcast_to(x, is_stray.shape)[index] for x in (values, stops))
        raise ValueError(
            f"`{name}` holds {value} at {index}, after the stop token, which is outside the "
            f"support. Pad that sequence with {stop}."
        )


def _refuse_values_outside(
    name: str, values: np.ndarray, is_wrong: Mask, events: Events, names: tuple[str, ...] | None
) -> None:
    if not is_wrong.any():
        return
    layout, index = events.layout, tuple(np.argwhere(is_wrong)[0].tolist())
    value = np.broadcast_to(values, is_wrong.shape + layout.step_shape)[index]
    support = "" if layout.support is None else f" {layout.support.tree}"
    support += " under the `transform`" * (events.transform is not None)
    where = f", in the column {names[index[-1]]!r}" if names and not layout.step_shape else ""
    fix = "Correct it, use a head that allows it, or mark padding with `lengths=`."
    if where and events.adapted_head.traits.num_positions:
        fix = "Correct it, make it missing, or give `tabular` wider `bounds` or another kind."
    if not np.broadcast_to(events.asks_for_terms, is_wrong.shape)[index]:
        fix = "That step is not scored, but later steps read it. Fill in a value that is inside."
    raise ValueError(
        f"`{name}` holds {value} at {index}{where}, which is outside the head's "
        f"support{support}. {fix}"
    )
