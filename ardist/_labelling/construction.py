"""Splits a distribution's labelled arguments into bare arrays for the core, and their `Labels`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Int
from numpyro.distributions.transforms import Transform

from .._core.arguments import ARRAYS, build_events, find_layout, rebuild_events
from .._core.batch import Events
from .._core.first_steps import CannotStart
from .._core.layout import Layout, ValueLayout, before_end
from .._core.validation import check_digits, check_digits_of_inputs
from .._data.alignment import Alignment, Role, as_one_series, is_labelled
from .._data.containers import as_array, as_unrounded
from .._data.frames import is_range_from_zero, show
from .._data.ids import is_named_multiindex, spelled_as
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
from ..networks._interface import Network
from .seasons import allowed_uneven, refuse_shifted_seasons, refuse_unseen_season

_PARTS = "network", "head"
# The arrays that a `TimeSeries` can supply as arguments, and that another one would replace.
FROM_DATA = "prefix", "covariates", "lengths", "prefix_lengths"

Arguments = dict[str, Any]  # arguments of `AutoregressiveDistribution`, by name
_Part = TypeVar("_Part")  # a network or a head


def build(
    old_events: Events | None,
    labels: Labels,
    changes: Arguments,
    token: object | None,
    protected_names: Collection[str] = (),
) -> tuple[Events, Labels]:
    """Builds the events and the labels of a new distribution, or of a changed copy of one.

    Args:
        old_events: The events to copy, or None to build them from `changes` alone.
        labels: The labels of `old_events`.
        changes: The arguments to set. `"data"` may be a `TimeSeries`, which supplies the event
            shape, the prefix, the covariates and the lengths unless `changes` has them too.
        token: The result of `code_token` for the network and the head.
        protected_names: The arguments of `old_events` that the `TimeSeries` must not replace.
    """
    changes = dict(changes)
    if "event_shape" in changes and old_events is not None and "data" not in changes:
        event_shape = as_shape("event_shape", changes["event_shape"])
        labels = _labels_for_event_shape(labels, old_events.layout, event_shape)
    data = changes.pop("data", None)
    if data is None:
        labels = labels.without(changes)
    else:
        if not isinstance(data, TimeSeries):
            raise TypeError(f"`data` must be an `ardist.TimeSeries`, but got {data!r:.80}.")
        data = unmasked(data)
        ignores_old_coding = bool({"network", "covariates"} & {*changes, *protected_names})
        if labels.coding is not None and not ignores_old_coding:
            # The old network needs its old indicator columns, even if `data` has fewer classes.
            data = with_classes_of(data, labels.coding)
        changes, labels = _add_arguments_from_data(
            data, old_events, labels, changes, protected_names
        )
    if "network" in changes:
        labels = _without_stale_names(labels, changes)
    if data is not None or isinstance(changes.get("scored"), TimeSeries) or _has_labels(changes):
        changes, labels = _align_arguments(old_events, labels, changes, data, token)
    try:
        if old_events is not None:
            events = rebuild_events(replace(old_events, token=token), changes)
        else:
            network, head = (Packed.of(changes.pop(name)) for name in _PARTS)
            events = build_events(network, head, token=token, **changes)
    except CannotStart as error:
        # If the prefix came from a `TimeSeries`, restate the error in the terms of that class.
        schedule = labels.schedule
        if schedule is None or "prefix" not in labels.from_data or "`prefix`" not in str(error):
            raise
        if schedule.ids is None:
            problem = str(error)
        else:
            problem = f"For {schedule.describe(error.index[-1])}: {error.reason}"
        raise ValueError(
            f"{problem} `condition_on` of `TimeSeries` sets the length of the prefix."
        ) from None
    if changes.get("prefix") is not None and "prefix" not in labels.from_data:
        _check_digits_of_prefix(as_unrounded("prefix", changes["prefix"]), events)
    for name in ("covariates", "context"):
        if changes.get(name) is not None:
            check_digits_of_inputs(name, as_unrounded(name, changes[name]))
    return events, tie_batched_arguments_to_ids(labels, events)


def _add_arguments_from_data(
    data: TimeSeries,
    old_events: Events | None,
    labels: Labels,
    changes: Arguments,
    protected_names: Collection[str],
) -> tuple[Arguments, Labels]:
    """Adds the arguments that `data` supplies to `changes`, and records that in `labels`."""
    facts = facts_of(data)
    if old_events is None or "network" in changes:
        network = changes["network"]
        has_same_setup = False
    else:
        network = old_events.network.value
        has_same_prefix_size = old_events.layout.prefix_size == prefix_size_of(data)
        has_same_setup = has_same_prefix_size and old_events.shape == facts.batch_shape
    network = unpack(Packed.of(network))
    data_arguments = {
        name: value
        for name, value in _arguments_from_data(data, network).items()
        if name not in changes and name not in protected_names
    }
    supplies_prefix = "prefix" in data_arguments
    old_timeline = labels.timeline if has_same_setup and supplies_prefix else None
    refuse_shifted_seasons(network, data, old_timeline)
    if supplies_prefix:
        data_arguments["max_prefix_gaps"] = _max_prefix_gaps(data)
        if facts.prefix_gaps is not None:
            refuse_unseen_season(network, data)
    supplies_covariates = "covariates" in data_arguments
    data_arguments["covariates_have_gaps"] = supplies_covariates and bool(facts.missing_covariate)
    labels = labels.without(["data", "value", *data_arguments, *changes])
    labels = replace(labels, from_data=frozenset(data_arguments) & set(FROM_DATA))
    return data_arguments | changes, labels


def _without_stale_names(labels: Labels, changes: Arguments) -> Labels:
    """Forgets the column names of the arguments that are replaced together with the network.

    A new network and its new inputs need not have the columns of the old ones.
    """
    stale_roles = {"columns" if name == "prefix" else name for name in changes}
    names = {role: columns for role, columns in labels.names.items() if role not in stale_roles}
    return replace(labels, names=names, coding=labels.coding if "covariates" in names else None)


def _max_prefix_gaps(data: TimeSeries) -> int:
    """Returns the largest number of gaps in the prefix of any series.

    A series with no steps borrows the prefix of another, so its gaps do not count.
    """
    facts = facts_of(data)
    is_gap = facts.prefix_gaps
    if is_gap is None:
        return 0
    if facts.schedule is not None:
        is_gap = is_gap[facts.schedule.lengths > 0]
    return int(is_gap.sum(1).max())


def _check_digits_of_prefix(prefix: Array | np.ndarray, events: Events) -> None:
    """Raises if float32 would lose the noise of the prefix. Its padding is ignored."""
    layout = events.layout
    has_row = before_end(layout.prefix_size, unpack(events.prefix_lengths))
    has_entry = has_row[(..., *[None] * len(layout.step_shape))]
    check_digits("prefix", prefix, has_entry, layout, layout.prefix_size)


def _has_labels(changes: Arguments) -> bool:
    """Returns True if any argument, or any parameter of the network or the head, has labels."""
    parts = {name: changes[name] for name in _PARTS if name in changes}
    other_arguments = [value for name, value in changes.items() if name not in parts]
    # A list of numbers has no labels, so there is no need to look at each of its entries.
    leaves = jax.tree.leaves(other_arguments, _is_list_of_numbers)
    return bool(parameter_labels(**parts)) or any(map(is_labelled, leaves))


def _is_list_of_numbers(node: object) -> bool:
    return isinstance(node, list | tuple) and bool(node) and np.isscalar(node[0])


def _labels_for_event_shape(
    labels: Labels, old_layout: Layout, event_shape: tuple[int, ...]
) -> Labels:
    """Forgets the labels of the steps if `event_shape` differs from the old one."""
    if event_shape == old_layout.event_shape:
        return labels
    names = dict(labels.names)
    if not old_layout.step_shape:  # The columns were then the steps themselves, as in a table.
        names.pop("columns", None)
    return replace(
        labels,
        names=names,
        from_data=frozenset(),
        schedule=None,
        future_covariates=None,
        timeline=None,
        times_from=(),
    )


def _arguments_from_data(data: TimeSeries, network: Network) -> Arguments:
    """Returns the distribution's arguments that `data` determines.

    If the prefix has gaps that `network` cannot take, only the rows after the last gap are kept.
    """
    facts = facts_of(data)
    prefix_size = prefix_size_of(data)
    arguments: Arguments = {
        "event_shape": data.shape[len(facts.batch_shape) :],
        "prefix": data.prefix if prefix_size else None,
        "covariates": data.covariates,
        "lengths": data.lengths if facts.is_ragged else None,
        "prefix_lengths": None,
        "observed": None,
    }
    if facts.prefix_gaps is None:
        return arguments
    schedule = facts.schedule
    if schedule is None:
        if as_network(network).traits.gaps is None:
            raise TypeError(
                "The prefix of a series has a gap. This network cannot take one when a single "
                "program serves all the series. Start that series later, or use one of "
                "`ardist.filters`."
            )
        return arguments
    prefix = schedule.flat(data.prefix)
    covariates = None if data.covariates is None else schedule.flat(data.covariates)
    # A series with no steps scores nothing, but still needs a prefix from which to start. It
    # borrows that of the longest series.
    lengths = schedule.lengths
    source_series = np.where(lengths == 0, lengths.argmax(), np.arange(len(lengths)))
    source_rows = np.tile(np.arange(prefix_size + len(data)), (len(lengths), 1))
    is_gap = facts.prefix_gaps[source_series]
    if is_gap.any() and as_network(network).traits.gaps is None:
        # Skip each prefix's rows up to its last gap, and move the remaining rows to the front.
        num_skipped = np.where(is_gap, np.arange(1, prefix_size + 1), 0).max(1)
        _refuse_short_prefix(data, network, num_skipped)
        shifted_rows = source_rows[:, :prefix_size] + num_skipped[:, None]
        source_rows[:, :prefix_size] = np.minimum(shifted_rows, prefix_size - 1)
        arguments["prefix_lengths"] = schedule.unfolded(prefix_size - num_skipped)
    prefix = prefix[source_series[:, None], source_rows[:, :prefix_size]]
    arguments["prefix"] = prefix.reshape(data.prefix.shape)
    if covariates is not None:
        arguments["covariates"] = schedule.unfolded(covariates[source_series[:, None], source_rows])
    return arguments


def _refuse_short_prefix(
    data: TimeSeries, network: Network, num_skipped: Int[np.ndarray, " series"]
) -> None:
    """Raises if the network needs more of a prefix than the rows after its last gap.

    Skipping the earlier rows is exact if the network would not have read them. It is also allowed
    for a neural network that learns to start anywhere.
    """
    memory = as_network(network).traits.memory
    worst_series = int(num_skipped.argmax())
    num_remaining = prefix_size_of(data) - num_skipped[worst_series]
    starts_anywhere = any(hints.starts == "anywhere" for hints in hints_in(network))
    if not starts_anywhere and (memory is None or memory > num_remaining):
        location = schedule_of(data).describe(worst_series, num_skipped[worst_series] - 1)
        raise ValueError(
            f"The prefix has a gap, in {location}, and this network cannot take one there. Fill it "
            "in, start that series later, or use one of `ardist.filters`."
        )


def value_roles(layout: ValueLayout, with_step_axes: bool = True) -> list[Role]:
    """Returns what each axis of an array of values lists, so that its labels can be matched.

    The axes are the series, the positions and, if `with_step_axes`, the entries of a step. Where
    the positions or a step have several axes, as in an image, those axes have no role.
    """
    roles: list[Role] = ["series"]
    position_rank = len(layout.position_shape)
    roles += ["steps"] if position_rank == 1 else [None] * position_rank
    if with_step_axes:
        step_rank = len(layout.step_shape)
        roles += ["columns"] if step_rank == 1 else [None] * step_rank
    return roles


def flag_roles(flags: Any, layout: Layout) -> list[Role]:
    """Returns the roles of the axes of `observed=`, which may mark each entry or whole steps."""
    marks_entries = np.shape(flags)[-len(layout.event_shape) :] == layout.event_shape
    return value_roles(layout, with_step_axes=marks_entries)


def _align_arguments(
    old_events: Events | None,
    labels: Labels,
    changes: Arguments,
    data: TimeSeries | None,
    token: object | None,
) -> tuple[Arguments, Labels]:
    """Reorders each labelled argument to match the labels that were seen first.

    Returns:
        `changes`, which is updated in place to hold bare arrays, and the labels of all the
        arguments.
    """
    old_shape = None if old_events is None else old_events.layout.event_shape
    event_shape = as_shape("event_shape", changes.get("event_shape", old_shape))
    if len(event_shape) == 1 and "prefix" in changes:
        changes["prefix"] = as_one_series("prefix", changes["prefix"], is_ambiguous=True)
    # The role of each axis depends on the layout, which is found from the arrays as they are.
    arrays: Arguments = {}
    for name in ("prefix", "covariates", "context"):
        value = changes[name] if name in changes else unpack(getattr(old_events, name, None))
        if value is not None:
            arrays[name] = value if isinstance(value, np.ndarray) else as_array(name, value)
    network, head = (
        Packed.of(changes[name]) if name in changes else getattr(old_events, name)
        for name in _PARTS
    )
    layout = find_layout(network, head, event_shape, arrays, token)
    alignment = Alignment(labels, layout.prefix_size, allowed_uneven(network.value))
    if data is not None:
        _read_data_labels(alignment, data, changes, layout)
    if isinstance(changes.get("scored"), TimeSeries):
        changes["scored"] = _scored_from_series(unmasked(changes["scored"]), alignment.labels, data)
    roles_of_values = value_roles(layout)
    step_roles = roles_of_values[len(roles_of_values) - len(layout.step_shape) :]
    roles: dict[str, list[Role]] = {
        "covariates": ["series", "rows" if "steps" in roles_of_values else None, "covariates"],
        "context": ["series", "context"],
        "prefix": ["series", "prefix", *step_roles],
        "observed": flag_roles(changes.get("observed"), layout),
        "scored": value_roles(layout, with_step_axes=False),
        "order": ["series", None],
    }
    for name in (*ARRAYS, "order"):
        if name in changes:
            changes[name] = alignment.read(name, changes[name], roles.get(name, ["series"]))
    transform = changes.get("transform")
    if isinstance(transform, Transform) and any(map(is_labelled, jax.tree.leaves(transform))):
        read_parameter = partial(alignment.read, "transform", roles=roles_of_values)
        changes["transform"] = jax.tree.map(read_parameter, transform)
    for name in _PARTS:
        if name in changes:
            changes[name] = _align_part(alignment, name, changes[name])
    return changes, alignment.finish()


def _scored_from_series(flags: TimeSeries, labels: Labels, data: TimeSeries | None) -> np.ndarray:
    """Looks up the flags of `scored=` by id and time, and returns them as booleans.

    Looking them up means that they still fit after a backtest has cut the data.
    """
    schedule = labels.schedule
    if schedule is None or not is_concrete(flags):
        raise TypeError(
            "`scored` is a `TimeSeries`, so the distribution needs `data=` with ids and times to "
            "match it to, and neither may be traced. Otherwise pass an array of booleans."
        )
    step_flags = at_steps_of("`scored`", flags, schedule)
    invalid_flags = step_flags[~np.isin(step_flags, (0, 1)) & ~np.isnan(step_flags)]
    if invalid_flags.size:
        raise ValueError(f"`scored` must be true or false, but holds {invalid_flags[0]:g}.")
    if data is not None and is_concrete(data):
        is_nan = np.isnan(np.asarray(data.values, float))
        has_value = ~is_nan.reshape(*step_flags.shape, -1).all(-1)
        unflagged_steps = np.argwhere(schedule.flat(has_value & np.isnan(step_flags)))
        if unflagged_steps.size:
            series, step = unflagged_steps[0]
            location = schedule.describe(series, int(step) + prefix_size_of(data))
            raise ValueError(f"`scored` has no flag for {location}. Say whether that step counts.")
    return step_flags != 0


def _read_data_labels(
    alignment: Alignment, data: TimeSeries, changes: Arguments, layout: Layout
) -> None:
    """Adds the column names, ids and times of `data` to `alignment`, or raises if they conflict.

    The arrays that `data` supplied to `changes` are put in the known order of columns, in place.
    """
    facts = facts_of(data)
    schedule = facts.schedule
    from_data = alignment.labels.from_data
    has_future = "covariates" in from_data and schedule is not None and is_concrete(data)
    future_covariates = future_covariates_of(data) if has_future else None
    coding = facts.coding if "covariates" in from_data else alignment.labels.coding
    for role, names in facts.names.items():
        if role == "covariates" and "covariates" not in from_data:
            continue
        order = alignment.match_names("data", role, names, is_strict=True)
        if order is None:
            continue
        argument = "covariates" if role == "covariates" else "prefix"
        if argument in from_data and changes[argument] is not None:
            changes[argument] = changes[argument][..., order]
        if argument == "covariates" and future_covariates is not None:
            future_covariates = future_covariates[..., order]
    labels = replace(
        alignment.labels, schedule=schedule, future_covariates=future_covariates, coding=coding
    )
    alignment.labels = _with_ids_of_data(labels, data)
    if schedule is None:
        return
    alignment.match_times("data", schedule.timeline)
    # An argument that was passed beside the data may have no times, but is for the data's times.
    arguments_beside_data = [
        name
        for name in ("prefix", "covariates", "observed", "scored")
        if name not in from_data and changes.get(name) is not None
    ]
    alignment.labels = alignment.labels.with_times(schedule.timeline, arguments_beside_data)


def _with_ids_of_data(labels: Labels, data: TimeSeries) -> Labels:
    """Adds the ids of `data` to `labels`. Raises if another argument is for different series."""
    known_ids = labels.ids
    if known_ids is not None and is_named_multiindex(data.ids):
        known_ids = spelled_as(known_ids, data.ids)
    if known_ids is not None and (data.ids is None or not data.ids.equals(known_ids)):
        # If either side has no real ids, the series are matched by position.
        is_unlabelled_panel = data.ids is None and bool(facts_of(data).batch_shape)
        is_default_index = is_range_from_zero(known_ids) and known_ids.name is None
        if not is_unlabelled_panel and not is_default_index:
            data_series = "only one series" if data.ids is None else show(data.ids)
            raise ValueError(
                f"`{labels.ids_from[0]}` is for the series {show(known_ids)}, but the data have "
                f"{data_series}. Give `{labels.ids_from[0]}` values for the series of the data."
            )
        labels = replace(labels, ids=None, ids_from=())
    return labels.with_ids(data.ids, ["data"])


def _align_part(alignment: Alignment, part_name: str, part: _Part) -> _Part:
    """Puts the labelled weights of a network or a head, and their labels, in the known order."""
    weight_labels = parameter_labels(**{part_name: part})
    if not weight_labels:
        return part
    modules = dict(modules_of({part_name: part}))
    weights = []
    for path, (weight, constraint) in weights_of(**{part_name: part}).items():
        if path in weight_labels:
            module_path, _, field = path.rpartition(".")
            event_rank = np.ndim(weight) if constraint is None else constraint.event_dim
            roles = _roles_of_weight(modules.get(module_path), field, event_rank)
            weight, weight_labels[path] = alignment.read_axes(
                path, as_unrounded(path, weight), weight_labels[path], roles, part_name
            )
            weight = as_array(path, weight)
        weights.append(weight)
    parts = with_weights(weights, **{part_name: part})
    return with_parameter_labels(weight_labels, **parts)[part_name]


def _roles_of_weight(module: object, field: str, event_rank: int) -> list[Role]:
    """Returns the roles of the axes of a weight, whose last `event_rank` belong to one series."""
    event_roles = hints_of(module).axes.get(field)
    if event_roles is None:
        return ["series", *[None] * event_rank]
    return ["series", *event_roles]


def tie_batched_arguments_to_ids(labels: Labels, events: Events) -> Labels:
    """Ties every argument that has an entry for each series to the ids, even if it is unlabelled.

    Such an argument cannot then be used silently with data for other series.
    """
    ids = labels.ids
    if ids is None or len(ids) < 2:
        return labels
    per_series_names = [
        name
        for name, argument in events.arguments.items()
        if any(shape[-1:] == (len(ids),) for shape in argument.batch_shapes)
    ]
    return labels.with_ids(ids, per_series_names)
