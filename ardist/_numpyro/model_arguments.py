"""Holds the arguments of a model, and finds or replaces each `TimeSeries` among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from .._data.timeseries.record import TimeSeries


def _is_series(node: object) -> bool:
    return isinstance(node, TimeSeries)


class Arguments(NamedTuple):
    """The positional and keyword arguments with which a model is called."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def series(self) -> list[TimeSeries]:
        """Every `TimeSeries` among the arguments, including those inside containers."""
        return list(filter(_is_series, jax.tree.leaves(self, _is_series)))

    def with_series(self, series: Iterable[object]) -> Arguments:
        """Returns the arguments with the items of `self.series` replaced by `series`, in order."""
        replacements = iter(series)
        return jax.tree.map(
            lambda x: next(replacements) if _is_series(x) else x, self, is_leaf=_is_series
        )
