"""What the ways in and out need of a distribution, beyond its public methods."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.arrays import Mask, Shape, is_concrete, is_float
from .._base.columns import WIDTH, readable, text_names
from .._base.containers import Data
from .._base.packing import Packed
from .._checks.fingerprint import fingerprint as fingerprint_of
from .._core.arguments import ARRAYS
from .._core.batching import TABLE
from .._core.values import as_value

if TYPE_CHECKING:
    from . import AutoregressiveDistribution


INPUTS = ("order", *ARRAYS)


def position_shape(d: AutoregressiveDistribution) -> Shape:
    return d.event_shape[: d.event_dim - len(d.step_shape)]


def step_count(d: AutoregressiveDistribution) -> int:
    return d._events.layout.steps


def prefix_size(d: AutoregressiveDistribution) -> int:
    """The rows of the prefix, with its padding."""
    return 0 if d.prefix is None else d.prefix.shape[-1 - len(d.step_shape)]


def as_events(
    name: str, d: AutoregressiveDistribution, value: Data, may_have_gaps: bool = False
) -> Array:
    """`value` as `d.log_prob` would accept it, with errors that call it `name`."""
    return as_value(name, value, d._events) if may_have_gaps else d._value(name, value)[0]


def takes_gaps(d: AutoregressiveDistribution) -> bool:
    """Whether `d` allows `observed=`."""
    return d._events.takes_gaps


def with_gaps(name: str, d: AutoregressiveDistribution, y: Data) -> AutoregressiveDistribution:
    """`d` with each NaN of `y` as a gap, if it allows `observed=`."""
    if not d._events.takes_gaps or not is_float(values := as_value(name, y, d._events)):
        return d
    if not is_concrete(values):
        return also_observed(d, ~jnp.isnan(values))
    gaps, exists = np.isnan(np.asarray(values)), d._events.exists
    has_gaps = (gaps & exists if is_concrete(exists) else gaps).any()
    return also_observed(d, ~gaps) if has_gaps else d


def also_observed(d: AutoregressiveDistribution, flags: Mask) -> AutoregressiveDistribution:
    if d.observed is None:
        return d.replace(observed=flags)
    own = d._events.aligned()["observed"].value
    with jax.ensure_compile_time_eval():
        both = own & flags
    return d.replace(observed=both)


def column_names(d: AutoregressiveDistribution) -> dict[str, list[str]]:
    """For each array argument of `d` whose columns have names, those."""
    found = {name: d._events.names(name) for name in (*ARRAYS, TABLE)}
    return {k: readable(names) for k, names in found.items() if names is not None and names.any()}


def require_same_columns(
    d: AutoregressiveDistribution, names: dict[str, list[str]], owner: str
) -> None:
    for name, own in column_names(d).items():
        if names.get(name, own) != own:
            raise ValueError(
                f"The columns of `{name}` are {names[name]} in {owner}, but {own} here. "
                "Put them in the same order."
            )


def head_reads_position(d: AutoregressiveDistribution) -> bool:
    return d._events.layout.uses_position


def packed_parts(d: AutoregressiveDistribution) -> list[Packed]:
    """The network and the head, whose `ranks` tell their arrays' batch axes."""
    return [d._events.aligned()[name] for name in ("network", "head")]


def encoded_names(d: AutoregressiveDistribution) -> dict[str, str]:
    """`column_names` in full, for a file."""
    found = {name: d._events.names(name) for name in column_names(d)}
    return {name: np.asarray(names, np.uint8).tobytes().hex() for name, names in found.items()}


def with_names(
    d: AutoregressiveDistribution, encoded: dict[str, str]
) -> AutoregressiveDistribution:
    """Undoes `encoded_names`."""
    events = d._events
    for name, text in encoded.items():
        names = np.frombuffer(bytes.fromhex(text), np.uint8).astype(np.float32)
        events = events.named(name, names.reshape(-1, WIDTH))
    return d._with(events)


def with_table_names(d: AutoregressiveDistribution, data: Data) -> AutoregressiveDistribution:
    """`d`, which from now on refuses the columns of `data` in another order."""
    names = text_names(data, d.event_shape[0]) if d.event_dim == 1 else None
    return d if names is None else d._with(d._events.named(TABLE, names))


def fingerprint(
    d: AutoregressiveDistribution, x: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The first steps of an event, and their terms: other code would give others."""
    return fingerprint_of(d._events, x)
