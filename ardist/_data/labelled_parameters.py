"""Reads the parameters of networks, heads and transforms, and keeps track of their labels."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Array, PyTree

from .._util.arrays import (
    Shape,
    default_float,
    is_concrete,
    is_float,
    reshaped,
    to_device,
    with_new_containers,
)
from .._util.labelled_arrays import Axes, LabelledArray, ParameterLabels
from .._util.parameters import Default, Parameterized, is_number, labels_of_part
from .._util.weights import modules_of, weights_of
from .containers import Data, as_array, as_unrounded
from .frames import axis_labels


def as_parameter(name: str, value: Data | None) -> Any:
    """Converts the argument of a network, a head or a transform to a float array.

    None and a `Default` are returned unchanged. A Python number becomes a Python float, and stands
    for every entry. Labelled data become a `LabelledArray`, whose labels `Parameterized` then moves
    into a static field.
    """
    if value is None or isinstance(value, Default):
        return value
    if is_number(value):
        return float(value)  # type: ignore[arg-type]
    if axes := axis_labels(value):
        return LabelledArray.of(np.array(as_unrounded(name, value), default_float()), tuple(axes))
    array = as_array(name, value)
    # Half precision is widened too, since a density would lose digits in it.
    if not is_float(array) or array.dtype.itemsize < 4:
        return to_device(np.asarray(array, float)) if is_concrete(array) else array.astype(float)
    return array


def with_axes(name: str, value: Data, rank: int) -> Array:
    """Converts a parameter to an array, and adds leading axes until it has at least `rank`."""
    parameter = as_parameter(name, value)
    shape = (1,) * (rank - np.ndim(parameter)) + np.shape(parameter)
    if isinstance(parameter, LabelledArray):
        return LabelledArray.of(parameter.reshape(shape), parameter.axes)  # type: ignore[return-value]
    array = as_array(name, parameter)
    return array if array.shape == shape else reshaped(array, shape)


def parameter_labels(**parts: PyTree) -> dict[str, Axes]:
    """Returns the labels of each labelled weight, under the name that `weights_of` gives it."""
    weights = {name: weight.value for name, weight in weights_of(**parts).items()}
    labels_by_weight = {}
    for name, value in weights.items():
        if axes := axis_labels(value):
            labels_by_weight[name] = tuple(axes)
    for name, module in modules_of(parts):
        if isinstance(module, Parameterized):
            for labels in labels_of_part(module):
                labels_by_weight[f"{name}.{labels.field}"] = labels.axes
    return {
        name: _without_stale_labels(axes, np.shape(weights[name]))
        for name, axes in labels_by_weight.items()
        if name in weights
    }


def _without_stale_labels(axes: Axes, shape: Shape) -> Axes:
    """Drops the labels of each axis whose size has changed, as it does in a mini-batch."""
    from_last_axis = [
        index if index is not None and len(index) == size else None
        for index, size in zip(reversed(axes), reversed(shape))
    ]
    return tuple(reversed(from_last_axis))


def with_parameter_labels(labels: dict[str, Axes], **parts: PyTree) -> dict[str, PyTree]:
    """Returns copies of the parts, whose weights have these labels and no others."""
    copies = with_new_containers(parts)
    for module_name, module in modules_of(copies):
        if not isinstance(module, Parameterized):
            continue
        module_labels = []
        for weight_name, axes in labels.items():
            owner_name, _, field = weight_name.rpartition(".")
            if owner_name == module_name:
                module_labels.append(ParameterLabels(field, axes))
        object.__setattr__(module, "_parameter_labels", tuple(module_labels))
    return copies
