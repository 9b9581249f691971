"""A model's arguments, and each `TimeSeries` among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from .._data.timeseries.record import TimeSeries


def _is_series(node: object) -> bool:
    return isinstance(node, TimeSeries)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def series(self) -> list[TimeSeries]:
        return list(filter(_is_series, jax.tree.leaves(self, _is_series)))

    def with_series(self, series: Iterable[Any]) -> Arguments:
        """The same arguments, with these in the places of `self.series`."""
        remaining = iter(series)
        return jax.tree.map(
            lambda x: next(remaining) if _is_series(x) else x, self, is_leaf=_is_series
        )
