"""The shapes of `transform=`, and the values that it can give."""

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
    """`IndependentTransform` only sums the Jacobian's terms, which the event does itself."""
    if isinstance(transform, IndependentTransform):
        return _elementwise(transform.base_transform)
    if type(transform) is ComposeTransform:
        return ComposeTransform(list(map(_elementwise, transform.parts)))
    return transform


def pack_transform(transform: Transform, layout: Layout) -> Packed:
    """Each of its parameters gets all the axes of an event, after any batch axes."""
    if not isinstance(transform, Transform):
        raise TypeError(
            "`transform` must be an instance of a NumPyro `Transform`, such as "
            f"`dist.transforms.ExpTransform()`, but got {transform!r:.80}."
        )
    transform = _elementwise(transform)
    name, shape = type(transform).__name__, layout.event_shape
    if transform.domain.event_dim or transform.codomain.event_dim:
        raise ValueError(f"`transform` must act on each number alone, but {name} acts on vectors.")
    if layout.is_discrete or (layout.has_masses and type(transform) is not AffineTransform):
        raise ValueError(
            f"`transform` is {name}, but the head is discrete, or has a mass at 0, which has no "
            "other scale. To transform what the network reads, use `networks.Transformed`."
            + FOR_MIXED_COLUMNS
            * (not layout.is_discrete)
        )

    def as_parameter(leaf: object) -> Array:
        array = with_axes("transform", leaf, 0)  # type: ignore[arg-type]
        own = (1,) * (len(shape) - array.ndim) + array.shape
        if any(size not in (1, full) for size, full in zip(own[::-1], shape[::-1])):
            raise ValueError(
                f"The parameters of `transform` must broadcast against (..., *{shape}), but one "
                f"has shape {array.shape}. For one value per series, use `value[:, None]`."
            )
        return array if array.shape == own else reshaped(array, own)

    try:
        leaves, structure = jax.tree.flatten(transform)
    except NotImplementedError as error:
        raise TypeError(
            f"`transform` must be a pytree, but {name} has no `tree_flatten`. Add one, or derive "
            "it from `ParameterFreeTransform`."
        ) from error
    arrays = list(map(as_parameter, leaves))
    return Packed.of(jax.tree.unflatten(structure, arrays), [len(shape)] * len(arrays))


def refuse_varying(transform: Packed, layout: Layout, needs: str) -> None:
    """Rows outside the event have no position, and so no parameters."""
    for array in transform.arrays:
        positions = array.shape[array.ndim - len(layout.event_shape) :][
            : len(layout.position_shape)
        ]
        if set(positions) != {1}:
            raise ValueError(
                f"{needs} needs a `transform` that is the same at every position, but a parameter "
                f"has shape {array.shape}. For one value per series, use `value[:, None]`."
            )


def outside_range(transform: Transform, values: Array, layout: Layout) -> np.ndarray:
    """Where concrete `(..., n, *step_shape)` values have no counterpart on the model's scale."""
    spare = (1,) * (len(layout.position_shape) - 1)
    split = values.ndim - len(layout.step_shape)
    with jax.ensure_compile_time_eval():
        exists = invert(
            transform, values.reshape(values.shape[:split] + spare + layout.step_shape)
        )[2]
    return ~np.asarray(exists).squeeze(
        tuple(range(-len(layout.event_shape) + 1, -len(layout.step_shape)))
    )
