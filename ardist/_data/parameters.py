"""Reads the parameters of networks, heads and transforms."""

import weakref
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array

from .._base.arrays import is_concrete, is_float, reshaped, to_device
from .._base.parameters import Default, is_number
from .containers import Data, as_array
from .frames import axis_labels

if TYPE_CHECKING:
    from pandas import Index

# A parameter becomes an array in its network's constructor, before there are data to match it to.
# So its labels wait here, by the `id` of that array, for the distribution's constructor.
_LABELS: dict[int, list["Index | None"]] = {}


def labels_of(value: Any) -> list["Index | None"]:
    """`axis_labels`, also for a parameter that had labels before it became an array."""
    if isinstance(value, jax.Array | np.ndarray | float):
        return _LABELS.get(id(value), [])
    return axis_labels(value)


def remember_labels(array: Array, labels: list["Index | None"]) -> None:
    _LABELS[id(array)] = labels
    weakref.finalize(array, _LABELS.pop, id(array), None)


def _labelled_as(array: Array, source: Any) -> Array:
    if array is not source and (labels := labels_of(source)):
        remember_labels(array, labels)
    return array


def as_parameter(name: str, value: Data | None) -> Any:
    """A float array. A Python number stays one, and stands for every entry."""
    if value is None or isinstance(value, Default):
        return value
    if is_number(value):
        return float(value)  # type: ignore[arg-type]
    array = as_array(name, value)
    if not is_float(array) or array.dtype.itemsize < 4:  # Half precision costs a density digits.
        array = to_device(np.asarray(array, float)) if is_concrete(array) else array.astype(float)
    return _labelled_as(array, value)


def with_axes(name: str, value: Data, rank: int) -> Array:
    """A parameter as an array with at least `rank` axes."""
    array = as_array(name, as_parameter(name, value))
    if array.ndim >= rank:
        return array
    shape = (1,) * (rank - array.ndim) + array.shape
    return _labelled_as(reshaped(array, shape), array)
