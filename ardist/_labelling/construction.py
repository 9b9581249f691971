"""Turns labelled arguments into the bare arrays of the core, and their `Labels`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import Transform

from .._core.arguments import ARRAYS, build_events, find_layout, rebuild_events
from .._core.batch import Events
from .._core.first_steps import CannotStart
from .._core.layout import Layout, ValueLayout, before_end
from .._core.validation import check_digits, check_digits_of_inputs
from .._data.alignment import Alignment, Role, as_one_series, is_labelled
from .._data.containers import as_array, as_unrounded
from .._data.frames import only_counts, show
from .._data.ids import has_columns, spelled_as
from .._data.labelled_parameters import parameter_labels, with_parameter_labels
from .._data.labels import Labels
from .._data.timeseries.derived import at_steps_of, with_classes_of
from .._data.timeseries.record import (
    TimeSeries,
    facts_of,
    future_covariates_of,
    prefix_size_of,
    schedule_of,
    unmasked,
)
from .._util.arrays import as_shape, is_concrete
from .._util.packing import Packed, unpack
from .._util.parameters import hints_of
from .._util.weights import hints_in, modules_of, weights_of, with_weights
from ..networks._adapter import as_network
from .seasons import allowed_uneven, refuse_shifted_seasons, refuse_unseen_season

_PARTS = "network", "head"
FROM_DATA = "prefix", "covariates", "lengths", "prefix_lengths"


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
        data = unmasked(data)
        if labels.coding is not None and not {"network", "covariates"} & {*changes, *keeps}:
            data = with_classes_of(data, labels.coding)
        network = unpack(Packed.of(network))
        own = {k: x for k, x in _arguments_of(data, network).items() if k not in (*changes, *keeps)}
        sizes = old and (old.layout.prefix_size, old.shape)
        is_moved = (
            sizes == (prefix_size_of(data), facts_of(data).batch_shape) and "network" not in changes
        )
        refuse_shifted_seasons(
            network, data, labels.timeline if is_moved and "prefix" in own else None
        )
        if "prefix" in own:
            own["most_prefix_gaps"] = _most_prefix_gaps(data)
        if "prefix" in own and facts_of(data).prefix_gaps is not None:
            refuse_unseen_season(network, data)
        own["covariates_have_gaps"] = "covariates" in own and bool(facts_of(data).missing_covariate)
        labels = labels.without(["data", "value", *own, *changes])
        labels, changes = replace(labels, from_data=frozenset(own) & set(FROM_DATA)), own | changes
    else:
        labels = labels.without(changes)
    if "network" in changes:  # New columns and a new network need not suit the old names.
        stale = {"columns" if k == "prefix" else k for k in changes}
        names = {k: x for k, x in labels.names.items() if k not in stale}
        labels = replace(
            labels, names=names, coding=labels.coding if "covariates" in names else None
        )
    if data is not None or isinstance(changes.get("scored"), TimeSeries) or _has_labels(changes):
        changes, labels = _aligned(old, labels, changes, data, token)
    try:
        if old is not None:
            events = rebuild_events(replace(old, token=token), changes)
        else:
            network, head = (Packed.of(changes.pop(name)) for name in _PARTS)
            events = build_events(network, head, token=token, **changes)
    except CannotStart as error:
        schedule = labels.schedule
        if schedule is None or "prefix" not in labels.from_data or "`prefix`" not in str(error):
            raise
        which = None if schedule.ids is None else schedule.describe(error.index[-1])
        raise ValueError(
            f"{error if which is None else f'For {which}: {error.reason}'} `condition_on` of "
            "`TimeSeries` sets the length of the prefix."
        ) from None
    if changes.get("prefix") is not None and "prefix" not in labels.from_data:
        _check_digits_of_prefix(as_unrounded("prefix", changes["prefix"]), events)
    for name in ("covariates", "context"):
        if changes.get(name) is not None:
            check_digits_of_inputs(name, as_unrounded(name, changes[name]))
    return events, with_ids_of_batches(labels, events)


def _most_prefix_gaps(data: TimeSeries) -> int:
    """A series that has not begun borrows another's prefix, so its own gaps do not count."""
    if (gaps := facts_of(data).prefix_gaps) is None:
        return 0
    schedule = facts_of(data).schedule
    return int((gaps if schedule is None else gaps[schedule.lengths > 0]).sum(1).max())


def _check_digits_of_prefix(prefix: Array | np.ndarray, events: Events) -> None:
    layout = events.layout
    exists = before_end(layout.prefix_size, unpack(events.prefix_lengths))
    by_entry = exists[(..., *[None] * len(layout.step_shape))]
    check_digits("prefix", prefix, by_entry, layout, layout.prefix_size)


def _has_labels(changes: dict[str, Any]) -> bool:
    parts = {name: changes[name] for name in _PARTS if name in changes}
    others = jax.tree.leaves([x for name, x in changes.items() if name not in parts], _is_data)
    return bool(parameter_labels(**parts)) or any(map(is_labelled, others))


def _is_data(node: object) -> bool:
    """A list of numbers need not be taken apart."""
    return isinstance(node, list | tuple) and bool(node) and np.isscalar(node[0])


def _for_other_steps(labels: Labels, old: Layout, shape: tuple[int, ...]) -> Labels:
    if shape == old.event_shape:
        return labels
    names = {k: x for k, x in labels.names.items() if k != "columns" or old.step_shape}
    return replace(
        labels,
        names=names,
        from_data=frozenset(),
        schedule=None,
        future_covariates=None,
        timeline=None,
        times_from=(),
    )


def _arguments_of(data: TimeSeries, network: Any) -> dict[str, Any]:
    before, rank = prefix_size_of(data), len(facts_of(data).batch_shape)
    arguments: dict[str, Any] = {
        "event_shape": data.shape[rank:],
        "prefix": data.prefix if before else None,
        "covariates": data.covariates,
        "lengths": data.lengths if facts_of(data).is_ragged else None,
        "prefix_lengths": None,
        "observed": None,
    }
    if (gaps := facts_of(data).prefix_gaps) is None:
        return arguments
    if (schedule := facts_of(data).schedule) is None:
        if as_network(network).traits.gaps is None:
            raise TypeError(
                "The prefix of a series has a gap, which this network cannot take in a program "
                "that serves all the series. Start that series later, or use `ardist.filters`."
            )
        return arguments
    prefix, covariates = (
        None if x is None else schedule.flat(x) for x in (data.prefix, data.covariates)
    )
    assert prefix is not None
    # A series that has not begun scores nothing, but still needs a prefix from which to start.
    lengths = schedule.lengths
    sources = np.where(lengths == 0, lengths.argmax(), np.arange(len(lengths)))
    rows = np.tile(np.arange(before + len(data)), (len(lengths), 1))
    is_gap = gaps[sources]
    if is_gap.any() and as_network(network).traits.gaps is None:
        skipped = np.where(is_gap, np.arange(1, before + 1), 0).max(1)
        _refuse_short_prefix(data, network, skipped)
        rows[:, :before] = np.minimum(rows[:, :before] + skipped[:, None], before - 1)
        arguments["prefix_lengths"] = schedule.unfolded(before - skipped)
    arguments["prefix"] = prefix[sources[:, None], rows[:, :before]].reshape(data.prefix.shape)
    if covariates is not None:
        arguments["covariates"] = schedule.unfolded(covariates[sources[:, None], rows])
    return arguments


def _refuse_short_prefix(data: TimeSeries, network: Any, skipped: np.ndarray) -> None:
    """A network that cannot take gaps reads only the end of the prefix, after its last gap.

    That is exact if it reads no further back. A neural network learns how to start anywhere.
    """
    memory, series = as_network(network).traits.memory, int(skipped.argmax())
    starts_anywhere = any(hints.starts == "anywhere" for hints in hints_in(network))
    if not starts_anywhere and (memory is None or memory > prefix_size_of(data) - skipped[series]):
        where = schedule_of(data).describe(series, skipped[series] - 1)
        raise ValueError(
            f"The prefix has a gap, in {where}, and this network cannot take one there. Fill it "
            "in, start that series later, or use one of `ardist.filters`."
        )


def value_roles(layout: ValueLayout, with_steps: bool = True) -> list[Role]:
    positions: list[Role] = (
        ["steps"] if len(layout.position_shape) == 1 else [None] * len(layout.position_shape)
    )
    variables: list[Role] = (
        ["columns"] if len(layout.step_shape) == 1 else [None] * len(layout.step_shape)
    )
    return ["series", *positions, *variables * with_steps]


def flag_roles(flags: Any, layout: Layout) -> list[Role]:
    """`observed=` may mark each entry, or whole steps."""
    shape = layout.event_shape
    return value_roles(layout, with_steps=np.shape(flags)[-len(shape) :] == shape)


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
    if isinstance(changes.get("scored"), TimeSeries):
        changes["scored"] = _flags_at_steps(unmasked(changes["scored"]), alignment.labels, data)
    steps = value_roles(layout)
    roles: dict[str, list[Role]] = {
        "covariates": ["series", "rows" if "steps" in steps else None, "covariates"],
        "context": ["series", "context"],
        "prefix": ["series", "prefix", *steps[len(steps) - len(layout.step_shape) :]],
        "observed": flag_roles(changes.get("observed"), layout),
        "scored": value_roles(layout, with_steps=False),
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
    return changes, alignment.finish()


def _flags_at_steps(flags: TimeSeries, labels: Labels, data: TimeSeries | None) -> np.ndarray:
    """`scored=` by id and time, so that it still fits when a backtest has cut the data."""
    if labels.schedule is None or not is_concrete(flags):
        raise TypeError(
            "`scored` is a `TimeSeries`, so the distribution needs `data=` with ids and times to "
            "match it to, and neither may be traced. Otherwise pass an array of booleans."
        )
    values = at_steps_of("`scored`", flags, labels.schedule)
    if (wrong := values[~np.isin(values, (0, 1)) & ~np.isnan(values)]).size:
        raise ValueError(f"`scored` must be true or false, but holds {wrong[0]:g}.")
    if data is not None and is_concrete(data):
        has_value = ~np.isnan(np.asarray(data.values, float)).reshape(*values.shape, -1).all(-1)
        if (lacking := np.argwhere(labels.schedule.flat(has_value & np.isnan(values)))).size:
            where = labels.schedule.describe(
                lacking[0, 0], int(lacking[0, 1]) + prefix_size_of(data)
            )
            raise ValueError(f"`scored` has no flag for {where}. Say whether that step counts.")
    return values != 0


def _read_data_labels(
    alignment: Alignment, data: TimeSeries, changes: dict[str, Any], layout: Layout
) -> None:
    facts, schedule = facts_of(data), facts_of(data).schedule
    from_data = alignment.labels.from_data
    has_future = "covariates" in from_data and schedule is not None and is_concrete(data)
    future = future_covariates_of(data) if has_future else None
    coding = facts.coding if "covariates" in from_data else alignment.labels.coding
    for role, names in facts.names.items():
        if role == "covariates" and role not in from_data:
            continue
        if (order := alignment.match_names("data", role, names, is_strict=True)) is None:
            continue
        name = "covariates" if role == "covariates" else "prefix"
        if name in from_data and changes[name] is not None:
            changes[name] = changes[name][..., order]
        if name == "covariates" and future is not None:
            future = future[..., order]
    labels = replace(alignment.labels, schedule=schedule, future_covariates=future, coding=coding)
    ids = labels.ids
    if ids is not None and has_columns(data.ids):
        ids = spelled_as(ids, data.ids)
    if ids is not None and (data.ids is None or not data.ids.equals(ids)):
        if not (data.ids is None and facts.batch_shape) and not (
            only_counts(ids) and ids.name is None
        ):
            raise ValueError(
                f"`{labels.ids_from[0]}` is for the series {show(ids)}, but the data have "
                f"{'only one' if data.ids is None else show(data.ids)}. Give it values for those."
            )
        labels = replace(labels, ids=None, ids_from=())
    alignment.labels = labels.with_ids(data.ids, ["data"])
    if schedule is None:
        return
    alignment.match_times("data", schedule.timeline)
    # An argument that was given beside the data has no times, but is for the same ones.
    beside = [
        k
        for k in ("prefix", "covariates", "observed", "scored")
        if k not in from_data and changes.get(k) is not None
    ]
    alignment.labels = alignment.labels.with_times(schedule.timeline, beside)


def _aligned_part(alignment: Alignment, key: str, part: Any) -> Any:
    """The part with its labelled weights in the known order, and their labels in that order too."""
    if not (labels := parameter_labels(**{key: part})):
        return part
    arrays, modules = [], dict(modules_of({key: part}))
    for name, (value, constraint) in weights_of(**{key: part}).items():
        if name in labels:
            owner, _, field = name.rpartition(".")
            rank = np.ndim(value) if constraint is None else constraint.event_dim
            roles = _roles_of_weight(modules.get(owner), field, rank)
            value, labels[name] = alignment.read_axes(
                name, as_unrounded(name, value), labels[name], roles, key
            )
            value = as_array(name, value)
        arrays.append(value)
    return with_parameter_labels(labels, **with_weights(arrays, **{key: part}))[key]


def _roles_of_weight(owner: object, field: str, rank: int) -> list[Role]:
    """`rank` is how many of its axes belong to one series."""
    axes = hints_of(owner).axes.get(field)
    return ["series", *([None] * rank if axes is None else axes)]


def with_ids_of_batches(labels: Labels, events: Events) -> Labels:
    """An unlabelled argument with an entry for each series is for the series that it came with."""
    if (ids := labels.ids) is None or len(ids) < 2:
        return labels
    arguments = events.arguments.items()
    found = [k for k, own in arguments if any(s[-1:] == (len(ids),) for s in own.batch_shapes)]
    return labels.with_ids(ids, found)
