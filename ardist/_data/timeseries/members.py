"""Presents the series of a panel one at a time, to a model that is written for a single series."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ..._util.arrays import is_concrete
from .derived import SOME_COVARIATE_IS_MISSING
from .record import TimeSeries, assemble

if TYPE_CHECKING:
    from pandas import Index


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class Member(TimeSeries):
    """One series of a panel, padded so that all the series share a compiled program.

    `members` returns all of them stacked along a first axis. Map over that axis before calling any
    method of `TimeSeries`.
    """

    @property
    def covariates(self) -> Float[np.ndarray, "rows C"] | None:
        """The covariates, padded with the last row, since a model of one series expects no NaN."""
        return self._covariate_rows


def members(panel: TimeSeries, steps: int = 0, uncut_panel: TimeSeries | None = None) -> Member:
    """Stacks the series of `panel`, each padded to at least `steps` steps.

    If `panel` was cut from `uncut_panel` at an origin, the static facts of the result are chosen to
    be the same at every origin.
    """
    schedule, prefix_size = panel._schedule, panel._prefix_size
    steps = max(steps, len(panel))
    is_cut = uncut_panel is not None
    if uncut_panel is None:
        uncut_panel = panel
    panel_facts, uncut_facts = panel._facts, uncut_panel._facts

    numpy: Any = np if is_concrete(panel) else jnp
    values, covariates = schedule.flat(panel.values), panel._covariate_rows
    if padding := steps - len(panel):
        pad_widths = [(0, 0), (0, padding)] + [(0, 0)] * (values.ndim - 2)
        values = numpy.pad(values * 1.0, pad_widths, constant_values=np.nan)
    if covariates is not None:
        last_rows = prefix_size + schedule.lengths[:, None] - 1
        rows = np.minimum(np.arange(prefix_size + steps), last_rows)
        covariates = schedule.flat(covariates)[np.arange(len(rows))[:, None], rows.clip(min=0)]

    max_gaps = None
    if panel_facts.max_gaps is not None and uncut_facts.max_gaps is not None:
        max_gaps = max(panel_facts.max_gaps, uncut_facts.max_gaps)
    lacks_a_covariate = panel_facts.missing_covariate or uncut_facts.missing_covariate
    facts = replace(
        panel_facts,
        schedule=None,
        ids=None,
        batch_shape=(),
        time_count=steps,
        shared_time=_shared_time(panel, steps, uncut_panel),
        is_ragged=panel_facts.is_ragged or padding > 0 or is_cut,
        has_gaps=panel_facts.has_gaps or uncut_facts.has_gaps,
        max_gaps=max_gaps,
        prefix_gaps=_worst_prefix_gaps(uncut_panel),
        missing_covariate=SOME_COVARIATE_IS_MISSING if lacks_a_covariate else None,
    )
    # Multiplying by 1.0 makes floats, so the dtypes are the same whether or not a cut left a NaN.
    return Member._of(
        {
            "values": values * 1.0 if facts.is_ragged else values,
            "prefix": schedule.flat(panel.prefix) * (1.0 if is_cut else 1),
            "lengths": schedule.lengths,
            "time_index": np.broadcast_to(np.arange(steps), (len(values), steps)),
            "_covariate_rows": covariates,
            "_facts": facts,
        }
    )


def _shared_time(panel: TimeSeries, steps: int, uncut_panel: TimeSeries) -> Index | None:
    """Returns the times of the steps, or None if the series or the windows start apart.

    One compiled program has only one `time`, which must then be right for all of them.
    """
    schedule = panel._schedule
    if not uncut_panel._schedule.timeline.is_shared or schedule.steps_as_read is None:
        return None
    return schedule.times_up_to(schedule.first + steps)[schedule.first : schedule.first + steps]


def _worst_prefix_gaps(panel: TimeSeries) -> Bool[np.ndarray, "1 n"] | None:
    """Returns the gaps of the prefix that has the most, among the series that have begun."""
    if (is_gap := panel._facts.prefix_gaps) is None:
        return None
    gap_counts = np.where(panel._schedule.lengths > 0, is_gap.sum(1), 0)
    return is_gap[[gap_counts.argmax()]] if gap_counts.any() else None


def single_series(panel: TimeSeries, series: int) -> TimeSeries:
    """Returns the series at position `series`, with its dates, as if it had been read by itself."""
    schedule = panel._schedule
    selection = slice(series, series + 1)
    series_schedule = replace(
        schedule,
        ids=None,
        batch_shape=(),
        lengths=schedule.lengths[selection],
        places=schedule.places[selection],
        first=int(schedule.places_up_to(schedule.prefix_size + 1)[series, -1]),
    )
    facts = replace(panel._facts, ids=None, batch_shape=())
    covariates = panel._covariate_rows
    if covariates is not None:
        covariates = schedule.flat(covariates)[selection]
    return assemble(facts, series_schedule, panel._rows[selection], covariates)
