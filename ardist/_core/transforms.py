"""Checks `transform=`."""

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform, Transform

from .._base.arrays import is_concrete, is_float
from .._base.containers import as_array
from .._base.packing import Packed
from .._base.private_names import is_eager
from .._base.supports import holds_integers
from .._base.transforms import invert, parts_of
from .batching import Events
from .series import Layout

_FOR_MIXED_COLUMNS = (
    " For a table of mixed columns, use one `AffineTransform` whose loc is 0 and whose scale is 1 "
    "at the discrete ones."
)


def pack_transform(transform: object, layout: Layout) -> Packed:
    """Each of its parameters gets all the axes of an event, after any batch axes."""
    if not isinstance(transform, Transform):
        raise TypeError(
            "`transform` must be an instance of a NumPyro `Transform`, such as "
            f"`dist.transforms.ExpTransform()`, but got {transform!r:.80}."
        )
    name, shape = type(transform).__name__, layout.event_shape
    if transform.domain.event_dim or transform.codomain.event_dim:
        raise ValueError(f"`transform` must act on each number alone, but {name} acts on vectors.")
    if layout.is_discrete or (layout.has_integers and type(transform) is not AffineTransform):
        raise ValueError(
            f"`transform` is {name}, but the head is discrete, and integers have no other scale. "
            "To transform what the network reads, use `networks.Transformed`."
            + _FOR_MIXED_COLUMNS
            * (not layout.is_discrete)
        )

    def as_parameter(leaf: object) -> Array:
        array = as_array("transform", leaf)  # type: ignore[arg-type]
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
        with jax.ensure_compile_time_eval():
            return (array if is_float(array) else array.astype(float)).reshape(own)

    try:
        leaves, structure = jax.tree.flatten(transform)
    except NotImplementedError as error:
        raise TypeError(
            f"`transform` must be a pytree, but {name} has no `tree_flatten`. Add one, or derive "
            "it from `ParameterFreeTransform`."
        ) from error
    arrays = list(map(as_parameter, leaves))
    transform = jax.tree.unflatten(structure, arrays)
    for scale in (part.scale for part in parts_of(transform) if isinstance(part, AffineTransform)):
        if is_concrete(scale) and (zeros := np.argwhere(np.asarray(scale) == 0)).size:
            raise ValueError(
                f"The scale of `transform` is 0 at {tuple(zeros[0].tolist())}. If that is the sd "
                "of a constant column, drop the column."
            )
    return Packed.of(transform, [len(shape)] * len(arrays))


def refuse_moved_integers(events: Events) -> None:
    """Where only some columns are discrete, the transform must leave those as they are."""
    if not (is_eager() and is_concrete(events.parts["transform"], events.parts["head"])):
        return
    affine, is_discrete = events.aligned()["transform"].value, holds_integers(events.step_support)
    if (moved := np.argwhere(is_discrete & ((affine.loc != 0) | (affine.scale != 1)))).size:
        raise ValueError(
            f"`transform` moves position {moved[0, -1]}, where the head is discrete."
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


def unreached(transform: Transform, values: Array, layout: Layout) -> np.ndarray:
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
