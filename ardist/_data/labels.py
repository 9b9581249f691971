"""The labels of a distribution's arguments, which travel beside its arrays."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax

from .schema import Schema
from .timelines import Timeline

if TYPE_CHECKING:
    from pandas import Index

    from .series import TimeSeries

Names = tuple[str, ...]


def holds_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Untraced:
    """A static value of a pytree that equals every other, so that a new one compiles nothing.

    A compiled program would keep the first one. So its owner drops it when the leaves are tracers.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Untraced)

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels:
    """Only `names`, `from_data` and `schema` count for equality, and are known under `jit`.

    Attributes:
        names: Those of the `"covariates"`, the `"context"`, and the `"columns"` of the values.
        from_data: The arguments that a `TimeSeries` gave, and that another one would replace.
        data: That `TimeSeries`.
        schema: The dtypes and class labels of the frame that `tabular` was given.
        ids: By argument, the labels of its series. They all agree.
        timelines: By argument, the times of the steps that it was given for. They all agree.
        prefix_times: The times of the prefix's own rows.
    """

    names: dict[str, Names] = field(default_factory=dict)
    from_data: frozenset[str] = frozenset()
    data: "TimeSeries | None" = None
    schema: Schema | None = None
    ids: dict[str, "Index"] = field(default_factory=dict)
    timelines: dict[str, Timeline] = field(default_factory=dict)
    prefix_times: "Index | None" = None

    @property
    def _static(self) -> tuple:
        return frozenset(self.names.items()), self.from_data, self.schema

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self._static == other._static

    def __hash__(self) -> int:
        return hash(self._static)

    def under_jit(self) -> Self:
        return type(self)(names=self.names, from_data=self.from_data, schema=self.schema)

    @property
    def series_ids(self) -> "Index | None":
        return next(iter(self.ids.values()), None)

    @property
    def timeline(self) -> Timeline | None:
        """That of the data or the values, if they have one."""
        order = "data", "value", *self.timelines
        known = [self.timelines[name] for name in order if name in self.timelines]
        return min(known, key=lambda timeline: not timeline.is_time, default=None)

    def without(self, arguments: Collection[str]) -> Self:
        """Forgets these arguments' ids and times. Names belong to the network, and stay."""
        return replace(
            self,
            from_data=self.from_data - set(arguments),
            data=None if "data" in arguments else self.data,
            ids={k: ids for k, ids in self.ids.items() if k not in arguments},
            timelines={k: own for k, own in self.timelines.items() if k not in arguments},
            prefix_times=None if "prefix" in arguments else self.prefix_times,
        )


def shortened(name: str) -> str:
    """A long name as files of format 2 hold it: its first 28 bytes, and a checksum."""
    text = name.encode()
    return f"{text[:28].decode(errors='ignore').rstrip()}...{zlib.crc32(text):08x}"


def require_same_names(own: dict[str, Names], others: dict[str, Names], owner: str) -> None:
    for role in own.keys() & others.keys():
        pairs = zip(own[role], others[role])
        if len(own[role]) != len(others[role]) or any(b not in (a, shortened(a)) for a, b in pairs):
            raise ValueError(
                f"The names of the {role} are {list(others[role])} in {owner}, but "
                f"{list(own[role])} here. Put them in the same order."
            )
