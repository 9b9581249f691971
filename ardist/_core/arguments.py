"""Checks the arguments of a distribution."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import Transform

from .._base.arrays import Shape, as_shape, is_concrete, is_float
from .._base.columns import Names, matched, names_of
from .._base.containers import Data, as_array, as_permutation, dates_of_rows
from .._base.packing import Packed
from ..heads._adapter import as_head
from ..heads._interface import AbstractHead, name_of
from ..networks._adapter import as_network
from ..networks._interface import AbstractNetwork
from .batching import NAMES, Events, marker
from .gaps import as_observed, check_start, refuse_partial_steps
from .probe import Shapes, probe
from .series import Layout, before_end, encode_order
from .transforms import pack_transform, refuse_moved_integers, refuse_varying, unreached
from .values import selected

ARRAYS = ("prefix", "covariates", "context", "lengths", "prefix_lengths", "observed")


def build_events(
    network: Packed,
    head: Packed,
    event_shape: int | Shape,
    order: Data | None,
    expanded: Shape,
    known_names: dict[str, Names | None],
    prefix_is_whole: bool = False,
    transform: Transform | None = None,
    **given: Data | None,
) -> Events:
    """`known_names` are those of the columns that the network was built or fitted for.

    `prefix_is_whole` says of a prefix that is traced by now that it had no gap when it was not.
    """
    arrays = {name: as_array(name, given[name]) for name in ARRAYS if given[name] is not None}
    event_shape = as_shape("event_shape", event_shape)
    if not event_shape:
        raise ValueError("`event_shape` needs at least one axis, but got (). Use 1 for one step.")
    if "context" in arrays and arrays["context"].ndim == 0:
        raise ValueError(
            "`context` must have shape (..., C), but has (). Use `context[..., None]`."
        )
    if (
        dates := dates_of_rows(given["covariates"])
    ) is not None and not dates.is_monotonic_increasing:
        warnings.warn(
            f"The rows of `covariates` are read by position, oldest first, but their dates do not "
            f"rise: they run from {dates[0]} to {dates[-1]}. Call `sort_index()` on them.",
            stacklevel=3,
        )
    structs = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
    prefix_shape = arrays["prefix"].shape if "prefix" in arrays else None
    shapes = Shapes(event_shape, prefix_shape, structs.get("covariates"), structs.get("context"))
    layout = probe(network, head, shapes)

    parts = {"network": network, "head": head, "marker": marker(expanded)}
    for name in (name for name in _with_columns(layout) if name in arrays):
        arrays[name], names = _by_name(name, given[name], known_names.get(name))
        parts[name + NAMES] = Packed.of(names)
    if order is not None:
        order = as_permutation("order", order, layout.steps)
        parts["order"] = Packed.of(encode_order(order), [1])
    before, declared = _prefix_size(arrays, layout), as_network(network.value)
    _check_head(as_head(head.value), declared, layout)
    _check_order(declared.required_order(before, layout.steps), order, layout.steps)
    if "prefix_lengths" in arrays and "prefix" not in arrays:
        raise ValueError("`prefix_lengths` says how much of `prefix` exists, but there is none.")
    for name, limit in {"lengths": layout.steps, "prefix_lengths": before}.items():
        if name in arrays:
            arrays[name] = _as_lengths(name, arrays[name], limit)
    ranks = {"prefix": 1 + len(layout.step_shape), "covariates": 2, "context": 1}
    if "observed" in arrays:
        ranks["observed"] = len(event_shape)
        arrays["observed"] = as_observed(arrays["observed"], layout, declared, as_head(head.value))
    if not prefix_is_whole and _prefix_has_gaps(arrays, layout, declared):
        layout = replace(layout, prefix_has_gaps=True)
    parts |= {name: Packed.of(array, [ranks.get(name, 0)]) for name, array in arrays.items()}
    if transform is not None:
        parts["transform"] = pack_transform(transform, layout)
    events = Events(parts, layout)
    _ = events.shape  # raises if the batch axes do not broadcast
    _check_inputs(arrays, layout, order, declared.traits.vocab_size)
    if transform is not None and layout.has_integers:
        refuse_moved_integers(events)
    if transform is not None and "prefix" in arrays:
        _check_prefix_scale(parts["transform"], arrays, layout)
    if declared.traits.checks_prefix:
        check_start(events)
    return events


def _with_columns(layout: Layout) -> tuple[str, ...]:
    """The arguments whose last axis lists variables, which may have names."""
    return ("covariates", "context", "prefix")[: 2 + (len(layout.step_shape) == 1)]


def _by_name(name: str, value: Data | None, known: Names | None) -> tuple[Array, Names]:
    """The array, and the names to remember: the known ones, or else its own."""
    array = matched(name, value, known)
    if known is None or len(known) != array.shape[-1]:
        return array, names_of(value, array.shape[-1])
    is_blank = is_concrete(known) and not np.any(np.asarray(known))
    return array, names_of(value, len(known)) if is_blank else known


def _prefix_has_gaps(arrays: dict[str, Array], layout: Layout, network: AbstractNetwork) -> bool:
    prefix, lengths = arrays.get("prefix"), arrays.get("prefix_lengths")
    if prefix is None or network.traits.gaps is None or not is_float(prefix):
        return False
    if not is_concrete(prefix, lengths):
        return True
    exists = before_end(_prefix_size(arrays, layout), jax.device_get(lengths))
    gaps = np.isnan(np.asarray(prefix)) & exists.reshape(
        exists.shape + (1,) * len(layout.step_shape)
    )
    refuse_partial_steps("prefix", gaps, layout, network)
    return bool(gaps.any())


def _check_head(head: AbstractHead, network: AbstractNetwork, layout: Layout) -> None:
    if network.traits.needs_loc_scale and not head.traits.is_loc_scale:
        raise ValueError(
            f"{name_of(network)} gives a loc and a log scale first, but {name_of(head)} reads "
            "other outputs there. Use `StudentT()`, `Spline` or `Gaussian()`."
        )
    if head.traits.num_positions not in (None, layout.steps):
        raise ValueError(
            f"The head is for {head.traits.num_positions} positions, but `event_shape` "
            f"{layout.event_shape} has {layout.steps}."
        )


def _check_order(required: tuple[int, ...] | None, order: Array | None, steps: int) -> None:
    if required is None or (not is_concrete(order) and len(required) == steps):
        return
    found = np.arange(steps) if order is None else order
    if len(required) != steps or (np.asarray(found) != required).any():
        raise ValueError(
            f"The network is causal under the order {np.array(required)}, but the "
            f"distribution's is {found}. Pass the same `order` to both."
        )


def _prefix_size(arrays: dict[str, Array], layout: Layout) -> int:
    return arrays["prefix"].shape[-1 - len(layout.step_shape)] if "prefix" in arrays else 0


def _as_lengths(name: str, lengths: Array, limit: int) -> Array:
    if lengths.dtype == bool or (is_float(lengths) and not is_concrete(lengths)):
        raise TypeError(f"`{name}` must hold integers, one per series, but is {lengths.dtype}.")
    if not is_concrete(lengths):
        return lengths.astype(int)
    values = np.asarray(lengths)
    if not np.all((values >= 0) & (values <= limit) & (values == np.round(values))):
        raise ValueError(f"`{name}` must hold integers from 0 to {limit}, but got {values}.")
    return as_array(name, values.astype(int))


def _check_inputs(
    arrays: dict[str, Array], layout: Layout, order: Array | None, vocab: int | None
) -> None:
    """Checks the values that the network will read, where they are concrete and not padding."""
    padding = arrays.get("lengths"), arrays.get("prefix_lengths"), order
    if not is_concrete(padding):
        return
    lengths, prefix_lengths, order = jax.device_get(padding)
    before = _prefix_size(arrays, layout)
    exists, counted = before_end(before, prefix_lengths), before_end(layout.steps, lengths, order)
    concrete = {name: np.asarray(array) for name, array in arrays.items() if is_concrete(array)}
    read = {"context": concrete.get("context", np.zeros(0)).ravel()}
    if "prefix" in concrete:
        read["prefix"] = selected(concrete["prefix"], exists, len(layout.step_shape))
        if layout.prefix_has_gaps:
            read["prefix"] = read["prefix"][~np.isnan(read["prefix"])]
    if "covariates" in concrete:
        halves = np.split(concrete["covariates"], [before], axis=-2)
        read["covariates"] = np.concatenate(list(map(selected, halves, (exists, counted), (1, 1))))
    for name, values in read.items():
        if (bad := values[~np.isfinite(values)]).size:
            raise ValueError(
                f"`{name}` must be finite, but holds {bad[0]}. Fill the gap, or mark padding at "
                "the end with `lengths=` or `prefix_lengths=`."
            )
    prefix = read.get("prefix", np.zeros(0))
    if not jnp.issubdtype(layout.dtype, jnp.floating) and (bad := prefix[prefix % 1 != 0]).size:
        raise ValueError(f"The head is discrete, so `prefix` must hold integers, not {bad[0]}.")
    if vocab is not None:
        _check_vocabulary(prefix, layout, vocab)


def _check_prefix_scale(transform: Packed, arrays: dict[str, Array], layout: Layout) -> None:
    refuse_varying(transform, layout, "`prefix`")
    prefix, lengths = arrays["prefix"], arrays.get("prefix_lengths")
    if not is_concrete(transform, prefix, lengths):
        return
    exists = before_end(_prefix_size(arrays, layout), jax.device_get(lengths))
    wrong = np.where(unreached(transform.value, prefix, layout), np.asarray(prefix), np.nan)
    if (bad := (found := selected(wrong, exists, len(layout.step_shape)))[~np.isnan(found)]).size:
        raise ValueError(
            f"`prefix` holds {bad[0]}, which `transform` cannot give. Like all values, it must be "
            "on the data's scale."
        )


def _check_vocabulary(prefix: np.ndarray, layout: Layout, vocab: int) -> None:
    reads = f"The network reads the integers 0..{vocab - 1} (its `vocab_size` is {vocab})"
    if (bad := prefix[(prefix < 0) | (prefix >= vocab)]).size:
        raise ValueError(f"{reads}, but `prefix` holds {bad[0]}.")
    if not layout.is_discrete:
        raise ValueError(f"{reads}, but the head is continuous. Use a discrete head.")
    support = None if layout.support is None else layout.support.tree
    if (largest := getattr(support, "upper_bound", 0)) >= vocab:
        raise ValueError(f"{reads}, but the head gives values up to {largest}.")
