"""Containers that carry pandas labels, with an array or among the static values of a pytree."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from pandas import Index

# The labels of an array's last axes, with None for an axis that has none.
Axes: TypeAlias = tuple["Index | None", ...]


class LabelledArray(np.ndarray):
    """A NumPy array that carries the labels of its last axes, in `axes`.

    A copy or a pickle keeps the labels. Indexing and arithmetic drop them.
    """

    axes: Axes = ()

    @classmethod
    def of(cls, values: np.ndarray, axes: Axes) -> Self:
        """Returns a view of `values` with these labels."""
        array = values.view(cls)
        array.axes = axes
        return array

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, is_scalar: bool = False
    ) -> Any:
        return np.asarray(array)[()]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).of, (np.asarray(self), self.axes)

    def __copy__(self) -> Self:
        return type(self).of(np.array(self), self.axes)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()


class ComparedByValue:
    """A mixin that compares a frozen dataclass by value, even if it holds arrays or pandas indexes.

    `jit` must be able to hash and compare every static value.
    """

    def __eq__(self, other: object) -> bool:
        names = [field.name for field in fields(self)]  # type: ignore[arg-type]
        return type(self) is type(other) and all(
            _are_equal(getattr(self, name), getattr(other, name)) for name in names
        )

    def __hash__(self) -> int:
        return hash(type(self))


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    if hasattr(first, "identical"):  # Both are pandas indexes.
        return first.dtype == second.dtype and first.identical(second)
    return first == second


@dataclass(frozen=True, eq=False)
class ParameterLabels(ComparedByValue):
    """The labels that came with the parameter in one field of a network or a head."""

    field: str
    axes: Axes
