"""Turns labelled arguments and values into the bare arrays of the core, and their `Labels`."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import Transform

from .._base.arrays import as_shape, is_concrete
from .._base.packing import Packed, unpack
from .._base.weights import modules_of, weights_of, with_weights
from .._core.arguments import ARRAYS, build_events, find_layout, rebuild_events
from .._core.batching import Events
from .._core.gaps import with_gaps_of
from .._core.series import Layout, before_end
from .._core.start import CannotStart
from .._core.validation import check_digits
from .._core.values import require_whole_events
from .._data.alignment import Alignment, Role, as_one_series, is_labelled, rows_in_time_order
from .._data.containers import as_array, as_unrounded
from .._data.frames import is_frame, is_instance, only_counts, show
from .._data.labels import Labels
from .._data.parameters import labels_of
from .._data.series import TimeSeries
from .._data.sources import covariate_table
from .._data.timelines import Timeline
from .._data.times import is_time, show_time
from ..networks._adapter import as_network
from ..networks._neural import Sequential
from .seasons import allowed_uneven, refuse_shifted_seasons

_PARTS = "network", "head"
_FROM_DATA = "prefix", "covariates", "lengths", "prefix_lengths"


def build(
    old: Events | None,
    labels: Labels,
    changes: dict[str, Any],
    token: object | None,
    keeps: Collection[str] = (),
) -> tuple[Events, Labels]:
    """The events of `old` with some arguments changed, or without `old`, of all the arguments.

    `changes` may have a `TimeSeries` as `"data"`. That gives its arguments, except those in
    `keeps`. `token` is from `code_token`.
    """
    changes, data = dict(changes), changes.get("data")
    if "event_shape" in changes and old is not None and "data" not in changes:
        labels = _for_other_steps(
            labels, old.layout, as_shape("event_shape", changes["event_shape"])
        )
    if changes.pop("data", None) is not None:
        if not isinstance(data, TimeSeries):
            raise TypeError(f"`data` must be an `ardist.TimeSeries`, but got {data!r:.80}.")
        network = changes["network"] if old is None or "network" in changes else old.network.value
        data = data._whole or data
        network = unpack(Packed.of(network))
        own = {k: x for k, x in _arguments_of(data, network).items() if k not in (*changes, *keeps)}
        sizes = old and (old.layout.prefix_size, old.shape)
        is_moved = sizes == (data._prefix_size, data._batch_shape) and "network" not in changes
        refuse_shifted_seasons(
            network, data, labels.timeline if is_moved and "prefix" in own else None
        )
        own["covariates_have_gaps"] = "covariates" in own and data._lacks_covariates
        labels = labels.without(["data", "value", *own, *changes])
        labels, changes = replace(labels, from_data=frozenset(own) & set(_FROM_DATA)), own | changes
    else:
        labels = labels.without(changes)
    if "network" in changes:  # New columns and a new network need not suit the old names.
        stale = {"columns" if k == "prefix" else k for k in changes}
        labels = replace(labels, names={k: x for k, x in labels.names.items() if k not in stale})
    if data is not None or any(map(is_labelled, jax.tree.leaves(list(changes.values()), _is_data))):
        changes, labels = _aligned(old, labels, changes, data, token)
    try:
        if old is not None:
            events = rebuild_events(replace(old, token=token), changes)
        else:
            network, head = (Packed.of(changes.pop(name)) for name in _PARTS)
            events = build_events(network, head, token=token, **changes)
    except CannotStart as error:
        if labels.data is None or "prefix" not in labels.from_data or "`prefix`" not in str(error):
            raise
        which = labels.data._name(error.index[-1]) if labels.data.ids is not None else None
        raise ValueError(
            f"{error if which is None else f'For {which}: {error.reason}'} `condition_on` of "
            "`TimeSeries` sets the length of the prefix."
        ) from None
    if changes.get("prefix") is not None:
        _check_digits_of_prefix(as_unrounded("prefix", changes["prefix"]), events)
    return events, _with_ids_of_batches(labels, events)


def _check_digits_of_prefix(prefix: Array | np.ndarray, events: Events) -> None:
    layout = events.layout
    exists = before_end(layout.prefix_size, unpack(events.prefix_lengths))
    by_entry = exists[(..., *[None] * len(layout.step_shape))]
    check_digits("prefix", prefix, by_entry, layout, layout.prefix_size)


def _is_data(node: object) -> bool:
    """A list of numbers need not be taken apart."""
    return isinstance(node, list | tuple) and bool(node) and np.isscalar(node[0])


def _for_other_steps(labels: Labels, old: Layout, shape: tuple[int, ...]) -> Labels:
    if shape == old.event_shape:
        return labels
    names = {k: x for k, x in labels.names.items() if k != "columns" or old.step_shape}
    return replace(labels, names=names, from_data=frozenset(), data=None, timelines={})


def _arguments_of(data: TimeSeries, network: Any) -> dict[str, Any]:
    before, rank = data._prefix_size, len(data._batch_shape)
    arguments: dict[str, Any] = {
        "event_shape": data.shape[rank:],
        "prefix": data.prefix if before else None,
        "covariates": data.covariates,
        "lengths": data.lengths if data._is_ragged else None,
        "prefix_lengths": None,
        "observed": None,
    }
    if not (is_concrete(data) and np.isnan(data.prefix).any()):
        return arguments
    prefix, covariates = (
        None if x is None else data._flat(x) for x in (data.prefix, data.covariates)
    )
    assert prefix is not None
    # A series that has not begun scores nothing, but still needs a prefix from which to start.
    lengths = data._flat(data.lengths)
    sources = np.where(lengths == 0, lengths.argmax(), np.arange(len(lengths)))
    rows = np.tile(np.arange(before + len(data)), (len(lengths), 1))
    is_gap = np.isnan(prefix[sources]).reshape(len(lengths), before, -1).any(-1)
    if is_gap.any() and as_network(network).traits.gaps is None:
        skipped = np.where(is_gap, np.arange(1, before + 1), 0).max(1)
        _refuse_short_prefix(data, network, skipped)
        rows[:, :before] = np.minimum(rows[:, :before] + skipped[:, None], before - 1)
        arguments["prefix_lengths"] = (before - skipped).reshape(data._batch_shape)
    arguments["prefix"] = prefix[sources[:, None], rows[:, :before]].reshape(data.prefix.shape)
    if covariates is not None:
        arguments["covariates"] = covariates[sources[:, None], rows].reshape(
            data._batch_shape + covariates.shape[1:]
        )
    return arguments


def _refuse_short_prefix(data: TimeSeries, network: Any, skipped: np.ndarray) -> None:
    """A network that cannot take gaps reads only the end of the prefix, after its last gap.

    That is exact if it reads no further back. A neural network learns how to start anywhere.
    """
    memory, series = as_network(network).traits.memory, int(skipped.argmax())
    is_neural = any(isinstance(module, Sequential) for _, module in modules_of({"": network}))
    if not is_neural and (memory is None or memory > data._prefix_size - skipped[series]):
        raise ValueError(
            f"The prefix has a gap, in {data._describe(series, skipped[series] - 1)}, and this "
            "network cannot take one there. Fill it in, start that series later, or use one of "
            "`ardist.filters`."
        )


def _value_roles(layout: Layout, with_steps: bool = True) -> list[Role]:
    positions: list[Role] = (
        ["steps"] if len(layout.position_shape) == 1 else [None] * len(layout.position_shape)
    )
    variables: list[Role] = (
        ["columns"] if len(layout.step_shape) == 1 else [None] * len(layout.step_shape)
    )
    return ["series", *positions, *variables * with_steps]


def _flag_roles(flags: Any, layout: Layout) -> list[Role]:
    """`observed=` may mark each entry, or whole steps."""
    shape = layout.event_shape
    return _value_roles(layout, with_steps=np.shape(flags)[-len(shape) :] == shape)


def _aligned(
    old: Events | None,
    labels: Labels,
    changes: dict[str, Any],
    data: TimeSeries | None,
    token: object | None,
) -> tuple[dict[str, Any], Labels]:
    """The changed arguments, each in the order of the labels that were seen first."""

    def current(name: str) -> Any:
        return changes[name] if name in changes else unpack(getattr(old, name, None))

    shape = as_shape("event_shape", changes.get("event_shape", old and old.layout.event_shape))
    if len(shape) == 1 and "prefix" in changes:
        changes["prefix"] = as_one_series("prefix", changes["prefix"], is_ambiguous=True)
    given = {name: current(name) for name in ("prefix", "covariates", "context")}
    arrays: dict[str, Any] = {
        k: x if isinstance(x, np.ndarray) else as_array(k, x)
        for k, x in given.items()
        if x is not None
    }
    parts = [Packed.of(changes[k]) if k in changes else getattr(old, k) for k in _PARTS]
    layout = find_layout(parts[0], parts[1], shape, arrays, token)
    alignment = Alignment(labels, layout.prefix_size, allowed_uneven(parts[0].value))
    if data is not None:
        _read_data_labels(alignment, data, changes, layout)
    steps = _value_roles(layout)
    roles: dict[str, list[Role]] = {
        "covariates": ["series", "rows" if "steps" in steps else None, "covariates"],
        "context": ["series", "context"],
        "prefix": ["series", "prefix", *steps[len(steps) - len(layout.step_shape) :]],
        "observed": _flag_roles(changes.get("observed"), layout),
        "order": ["series", None],
    }
    for name in (name for name in (*ARRAYS, "order") if name in changes):
        changes[name] = alignment.read(name, changes[name], roles.get(name, ["series"]))
    if isinstance(transform := changes.get("transform"), Transform) and any(
        map(is_labelled, jax.tree.leaves(transform))
    ):
        read = partial(alignment.read, "transform", roles=steps)
        changes["transform"] = jax.tree.map(read, transform)
    for name in (name for name in _PARTS if name in changes):
        changes[name] = _aligned_part(alignment, name, changes[name])
    return changes, alignment.check_times()


def _read_data_labels(
    alignment: Alignment, data: TimeSeries, changes: dict[str, Any], layout: Layout
) -> None:
    for role, names in data._names.items():
        if role == "covariates" and role not in alignment.labels.from_data:
            continue
        if (order := alignment.match_names("data", role, names, is_strict=True)) is None:
            continue
        name = "covariates" if role == "covariates" else "prefix"
        if name in alignment.labels.from_data and changes[name] is not None:
            changes[name] = changes[name][..., order]
    if data._timeline is None:  # It is traced, and has no labels but its names.
        return
    labels = alignment.labels = replace(alignment.labels, data=data)
    if labels.ids and (data.ids is None or not data.ids.equals(labels.series_ids)):
        name, ids = next(iter(labels.ids.items()))
        if not (data.ids is None and data._batch_shape) and not (
            only_counts(ids) and ids.name is None
        ):
            raise ValueError(
                f"`{name}` is for the series {show(ids)}, but the data have "
                f"{'only one' if data.ids is None else show(data.ids)}. Give it values for those."
            )
        labels.ids.clear()
    if data.ids is not None:
        labels.ids["data"] = data.ids
    labels.timelines["data"] = data._timeline
    # An argument that was given beside the data has no times, but is for the same ones.
    for name in {"prefix", "covariates", "observed"} - labels.from_data:
        if changes.get(name) is not None:
            labels.timelines[name] = data._timeline


def _aligned_part(alignment: Alignment, key: str, part: Any) -> Any:
    weights = weights_of(**{key: part})
    if not any(is_labelled(weight.value) for weight in weights.values()):
        return part
    arrays = []
    for name, (value, constraint) in weights.items():
        rank = np.ndim(value) if constraint is None else constraint.event_dim
        roles: list[Role] = [None] * rank
        if name.endswith(".covariate_coef"):
            roles = ["columns", "covariates"][-rank:]  # type: ignore[assignment]
        elif name.endswith(".intercept") and rank == 1:
            roles = ["columns"]
        aligned = alignment.read(name, value, ["series", *roles], key=key)
        arrays.append(as_array(name, aligned) if is_labelled(value) else value)
    return with_weights(arrays, **{key: part})[key]


def _with_ids_of_batches(labels: Labels, events: Events) -> Labels:
    """An unlabelled argument with an entry for each series is for the series that it came with."""
    if (ids := labels.series_ids) is None or len(ids) < 2:
        return labels
    arguments = events.arguments.items()
    found = [k for k, own in arguments if any(s[-1:] == (len(ids),) for s in own.batch_shapes)]
    return replace(labels, ids=labels.ids | dict.fromkeys(found, ids))


def read_value(
    name: str, value: Any, events: Events, labels: Labels, reorders: bool
) -> tuple[Events, Labels, Array | np.ndarray]:
    """`value` as an array with all its digits, with the events and the labels that go with it."""
    if isinstance(value, TimeSeries):
        return _read_series(name, value._whole or value, events, labels)
    if labels.schema is not None and _is_rows(value):
        value = labels.schema.encode(name, value)
    if not is_labelled(value):
        return events, labels, _as_events(name, value, events)
    layout = events.layout
    if len(layout.event_shape) == 1 and layout.steps != 1:
        value = as_one_series(name, value, is_ambiguous=False)
    alignment = Alignment(labels.without(["value"]), 0, allowed_uneven(events.network.value))
    array = alignment.read(name, value, _value_roles(layout), key="value", reorders=reorders)
    array = _as_events(name, array, events)
    if array.ndim == len(layout.event_shape):
        _refuse_one_series_for_a_panel(name, events)
    return events, _with_ids_of_batches(alignment.check_times(), events), array


def _as_events(name: str, value: Any, events: Events) -> Array | np.ndarray:
    require_whole_events(name, array := as_unrounded(name, value), events)
    return array


def _is_rows(value: Any) -> bool:
    return is_frame(value) or is_instance(value, "pandas", "Series")


def _read_series(
    name: str, data: TimeSeries, events: Events, labels: Labels
) -> tuple[Events, Labels, Array | np.ndarray]:
    """A `TimeSeries` brings its own prefix, covariates and lengths, unless others were given."""
    if data is not labels.data:
        keeps = {k for k in (*_FROM_DATA, "observed") if getattr(events, k) is not None}
        keeps -= labels.from_data
        keeps |= {"prefix_lengths"} if "prefix" in keeps else set()
        keeps |= {"covariates"} if events.covariates is None else set()
        events, labels = build(events, labels, {"data": data}, events.token, keeps)
    values, own = data.values, data._names.get("columns")
    if own is not None and own != labels.names["columns"]:
        order = Alignment(labels, 0, "any").match_names(name, "columns", own, is_strict=True)
        values = values if order is None else values[..., order]
    if not data._batch_shape:
        _refuse_one_series_for_a_panel(name, events)
    array = _as_events(name, values, events)
    return with_gaps_of(array, events) if data._has_gaps else events, labels, array


def _refuse_one_series_for_a_panel(name: str, events: Events) -> None:
    if events.lengths is not None and np.size(events.lengths.value) > 1:
        raise ValueError(
            f"`{name}` is one series, but `lengths` has shape {np.shape(events.lengths.value)}, as "
            "for a panel. Pass all the series, or `.to_numpy()` to score this one at each length."
        )


def read_flags(name: str, flags: Any, events: Events, labels: Labels) -> Any:
    """`observed=`, or an entry for each series such as `mask=`, in the distribution's order."""
    if not is_labelled(flags):
        return flags
    alignment = Alignment(labels, 0, allowed_uneven(events.network.value))
    if labels.schema is not None and name == "observed" and is_frame(flags):
        flags = labels.schema.in_order(name, flags)
    roles: list[Role] = _flag_roles(flags, events.layout) if name == "observed" else ["series"]
    flags = alignment.read(name, flags, roles, key="flags")
    alignment.check_times()
    return flags


def read_like_values(name: str, array: Any, events: Events, labels: Labels) -> Any:
    """An array that broadcasts against the values, in the order of the distribution."""
    if not is_labelled(array):
        return array
    alignment = Alignment(labels, 0, allowed_uneven(events.network.value))
    array = alignment.read(name, array, _value_roles(events.layout), key="bounds")
    alignment.check_times()
    return array


def future_of(events: Events, labels: Labels, horizon: int) -> Timeline | None:
    """The times of the steps after each series' end, if they are known."""
    lengths = unpack(events.lengths)
    if labels.timeline is None or not is_concrete(lengths):
        return None
    if _ends_with_its_data(events, labels):
        return labels.data._future(horizon)  # type: ignore[union-attr]
    return labels.timeline.following(lengths, horizon)


def _ends_with_its_data(events: Events, labels: Labels) -> bool:
    return labels.data is not None and ("lengths" in labels.from_data or events.lengths is None)


def read_future(
    covariates: Any, horizon: int, events: Events, labels: Labels
) -> tuple[Any, Labels]:
    """A forecast's covariates as an array, and its labels."""
    future, data = future_of(events, labels, horizon), labels.data
    timelines = {} if future is None else {"prefix": future}
    ids = {k: x for k, x in labels.ids.items() if k not in ("data", "value", "lengths", "observed")}
    if labels.series_ids is not None:  # The values become the prefix.
        ids["prefix"] = labels.series_ids
    alignment = Alignment(Labels(names=labels.names, ids=ids, timelines=timelines), 0, "any")
    if data is not None and _ends_with_its_data(events, labels):
        if not ((lengths := data._flat(data.lengths)).all() or data._is_lenient):
            raise ValueError(
                f"There is no step of {data._name(lengths.argmin())} to go on from. Drop it."
            )
        table = covariate_table(covariates, data.time.name, getattr(data.ids, "name", None))
        if table is not None or (
            covariates is None
            and events.covariates is not None
            and "covariates" in labels.from_data
        ):
            names = data._names.get("covariates") if table is None else table.columns
            covariates = data._future_covariates(horizon, table)
            order = names and alignment.match_names("covariates", "covariates", tuple(names), True)
            covariates = covariates if order is None else covariates[..., order]
    is_dated = future is not None and future.is_time
    if not is_dated and events.lengths is not None and is_concrete(events.lengths):
        _refuse_one_future_for_ragged_ends(covariates, events.lengths.value)
    covariates = rows_in_time_order("covariates", covariates, future)
    covariates = alignment.read("covariates", covariates, ["series", None, "covariates"])
    return None if covariates is None else as_array("covariates", covariates), alignment.labels


def _refuse_one_future_for_ragged_ends(covariates: Any, lengths: Array) -> None:
    """Each series is forecast from its own end, so one dated table cannot serve them all."""
    axes = labels_of(covariates)
    if len(axes) == 2 and axes[0] is not None and is_time(axes[0]) and np.ptp(np.asarray(lengths)):
        raise ValueError(
            f"Every series would get the `covariates` that begin at {show_time(axes[0][0])}, but "
            "their `lengths` differ, and each goes on from its own end. Read the data with "
            "`ardist.TimeSeries`, or pass rows for each series, (series, horizon, C)."
        )
