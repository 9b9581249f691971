"""Checks the argument `transform=`: its kind, the shapes of its parameters, and its range."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    IndependentTransform,
    Transform,
)

from .._data.labelled_parameters import with_axes
from .._util.arrays import reshaped
from .._util.elementwise import invert
from .._util.packing import Packed
from .layout import Layout

FOR_MIXED_COLUMNS = (
    " For a table of mixed columns, use one `AffineTransform` whose loc is 0 and whose scale is 1 "
    "at the discrete ones."
)


def _elementwise(transform: Transform) -> Transform:
    """Removes each `IndependentTransform`, since the event sums the Jacobian's terms itself."""
    if isinstance(transform, IndependentTransform):
        return _elementwise(transform.base_transform)
    if type(transform) is ComposeTransform:
        return ComposeTransform(list(map(_elementwise, transform.parts)))
    return transform


def pack_transform(transform: Transform, layout: Layout) -> Packed:
    """Checks and packs `transform`. Each parameter gets an event's axes, after its batch axes."""
    if not isinstance(transform, Transform):
        raise TypeError(
            "`transform` must be an instance of a NumPyro `Transform`, such as "
            f"`dist.transforms.ExpTransform()`, but got {transform!r:.80}."
        )
    transform = _elementwise(transform)
    name = type(transform).__name__
    event_shape = layout.event_shape
    if transform.domain.event_dim or transform.codomain.event_dim:
        raise ValueError(f"`transform` must act on each number alone, but {name} acts on vectors.")
    if layout.is_discrete or (layout.has_masses and type(transform) is not AffineTransform):
        hint = "" if layout.is_discrete else FOR_MIXED_COLUMNS
        raise ValueError(
            f"`transform` is {name}, but the head is discrete, or has a mass at 0, which has no "
            "other scale. To transform what the network reads, use `networks.Transformed`." + hint
        )

    def as_parameter(leaf: object) -> Array:
        array = with_axes("transform", leaf, 0)  # type: ignore[arg-type]
        padded_shape = (1,) * (len(event_shape) - array.ndim) + array.shape
        size_pairs = zip(padded_shape[::-1], event_shape[::-1])
        if any(size not in (1, event_size) for size, event_size in size_pairs):
            raise ValueError(
                f"The parameters of `transform` must broadcast against (..., *{event_shape}), but "
                f"one has shape {array.shape}. For one value per series, use `value[:, None]`."
            )
        return array if array.shape == padded_shape else reshaped(array, padded_shape)

    try:
        leaves, structure = jax.tree.flatten(transform)
    except NotImplementedError as error:
        raise TypeError(
            f"`transform` must be a pytree, but {name} has no `tree_flatten`. Add one, or derive "
            "it from `ParameterFreeTransform`."
        ) from error
    arrays = list(map(as_parameter, leaves))
    return Packed.of(jax.tree.unflatten(structure, arrays), [len(event_shape)] * len(arrays))


def refuse_varying(transform: Packed, layout: Layout, feature: str) -> None:
    """Raises if a parameter of `transform` varies by position.

    `feature` names a prefix or a forecast, for the message. Their rows lie outside the event, so
    they have no position at which to look a parameter up.
    """
    for array in transform.arrays:
        event_sizes = array.shape[array.ndim - len(layout.event_shape) :]
        position_sizes = event_sizes[: len(layout.position_shape)]
        if set(position_sizes) != {1}:
            raise ValueError(
                f"{feature} needs a `transform` that is the same at every position, but a "
                f"parameter has shape {array.shape}. For one value per series, use "
                "`value[:, None]`."
            )


def outside_range(transform: Transform, values: Array, layout: Layout) -> np.ndarray:
    """Flags the concrete `(..., n, *step_shape)` values that `transform` cannot give."""
    # The parameters have all the position axes of an event, but `values` has only one.
    unit_sizes = (1,) * (len(layout.position_shape) - 1)
    unit_axes = tuple(range(-len(layout.event_shape) + 1, -len(layout.step_shape)))
    row_shape = values.shape[: values.ndim - len(layout.step_shape)]
    with jax.ensure_compile_time_eval():
        values = values.reshape(row_shape + unit_sizes + layout.step_shape)
        _, _, is_in_range = invert(transform, values)
    return ~np.asarray(is_in_range).squeeze(unit_axes)
