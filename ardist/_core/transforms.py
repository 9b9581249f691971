"""Checks `transform=`."""

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    IndependentTransform,
    Transform,
)

from .._base.arrays import is_concrete
from .._base.packing import Packed, unpack
from .._base.private_names import is_eager
from .._base.rounding import rearranged
from .._base.supports import has_mass
from .._base.transforms import flatten_chain, invert
from .._data.parameters import with_axes
from .batching import Events
from .series import Layout

_FOR_MIXED_COLUMNS = (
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
            + _FOR_MIXED_COLUMNS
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
        if is_concrete(array) and np.isnan(np.asarray(array)).any():
            raise ValueError(
                f"A parameter of `transform` is NaN: {array}. For data with gaps, use `np.nanmean`."
            )
        return array if array.shape == own else rearranged(lambda a: a.reshape(own), array)

    try:
        leaves, structure = jax.tree.flatten(transform)
    except NotImplementedError as error:
        raise TypeError(
            f"`transform` must be a pytree, but {name} has no `tree_flatten`. Add one, or derive "
            "it from `ParameterFreeTransform`."
        ) from error
    arrays = list(map(as_parameter, leaves))
    transform = jax.tree.unflatten(structure, arrays)
    for scale in (
        own.scale for own in flatten_chain(transform) if isinstance(own, AffineTransform)
    ):
        if is_concrete(scale) and (zeros := np.argwhere(np.asarray(scale) == 0)).size:
            raise ValueError(
                f"The scale of `transform` is 0 at {tuple(zeros[0].tolist())}. If that is the sd "
                "of a constant column, drop the column."
            )
    return Packed.of(transform, [len(shape)] * len(arrays))


def refuse_moved_integers(events: Events) -> None:
    """Where only some columns are discrete, the transform must leave those as they are."""
    if not (is_eager() and is_concrete(events.transform, events.head)):
        return
    affine, is_discrete = unpack(events.aligned().transform), has_mass(events.step_support, 0)
    if (moved := np.argwhere(is_discrete & ((affine.loc != 0) | (affine.scale != 1)))).size:
        raise ValueError(
            f"`transform` moves position {moved[0, -1]}, where some values have a mass."
            + _FOR_MIXED_COLUMNS
        )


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
