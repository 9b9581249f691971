"""Reads the parameters of networks, heads and transforms, and their labels."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Array, PyTree

from .._util.arrays import (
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
    """A float array. A Python number stays one, and stands for every entry.

    An array keeps any labels, until `Parameterized` moves them into a static field.
    """
    if value is None or isinstance(value, Default):
        return value
    if is_number(value):
        return float(value)  # type: ignore[arg-type]
    if axes := axis_labels(value):
        return LabelledArray.of(np.array(as_unrounded(name, value), default_float()), tuple(axes))
    array = as_array(name, value)
    if not is_float(array) or array.dtype.itemsize < 4:  # Half precision costs a density digits.
        return to_device(np.asarray(array, float)) if is_concrete(array) else array.astype(float)
    return array


def with_axes(name: str, value: Data, rank: int) -> Array:
    """A parameter as an array with at least `rank` axes."""
    parameter = as_parameter(name, value)
    shape = (1,) * (rank - np.ndim(parameter)) + np.shape(parameter)
    if isinstance(parameter, LabelledArray):
        return LabelledArray.of(parameter.reshape(shape), parameter.axes)  # type: ignore[return-value]
    array = as_array(name, parameter)
    return array if array.shape == shape else reshaped(array, shape)


def parameter_labels(**parts: PyTree) -> dict[str, Axes]:
    """The labels of each labelled weight, under the name that `weights_of` gives it."""
    weights = {name: weight.value for name, weight in weights_of(**parts).items()}
    found = {name: tuple(axes) for name, value in weights.items() if (axes := axis_labels(value))}
    for name, module in modules_of(parts):
        for labels in labels_of_part(module) if isinstance(module, Parameterized) else ():
            found[f"{name}.{labels.field}"] = labels.axes
    # Labels no longer hold for an array that was cut or replaced, as in a mini-batch.
    return {
        name: _fitting(axes, np.shape(weights[name]))
        for name, axes in found.items()
        if name in weights
    }


def _fitting(axes: Axes, shape: tuple[int, ...]) -> Axes:
    pairs = zip(axes[::-1], shape[::-1])
    return tuple(None if index is None or len(index) != size else index for index, size in pairs)[
        ::-1
    ]


def with_parameter_labels(labels: dict[str, Axes], **parts: PyTree) -> dict[str, PyTree]:
    """Copies of the parts, whose weights have these labels and no others."""
    copies = with_new_containers(parts)
    for name, module in modules_of(copies):
        if isinstance(module, Parameterized):
            places = ((*weight.rpartition("."), axes) for weight, axes in labels.items())
            own = (
                ParameterLabels(field, axes) for owner, _, field, axes in places if owner == name
            )
            object.__setattr__(module, "_parameter_labels", tuple(own))
    return copies
