"""Finds the sites that read future cells of a `TimeSeries`, which have no value yet.

The test runs the model with other values in those cells, and sees which sites' futures change. A
site that reads a lag of the values would get a wrong forecast. A summary such as `nanstd` changes
too, but is harmless while the cells are NaN. Two things tell a summary from a lag: a summary also
changes the density of the past, and it stays the same if the same values come at other steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._data.timeseries.derived import with_shown_values
from .._data.timeseries.record import TimeSeries, unmasked
from .._numpyro.continuation import replayed_trace
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Ends
from .._numpyro.sites import Model, Trace
from .._util.compat import depends_on
from .laws import Law, Span, differ, laws
from .replay import log_densities

# These tolerances are in nats. Summing values in another order changes a scale's last digits.
_TOLERANCE = 1e-5
_REORDERING_TOLERANCE = 1e-2


class Cells:
    """Makes versions of a `TimeSeries` in which the model's code sees other values.

    All the arrays broadcast to `(series, steps, entries)`.

    Attributes:
        data: The `TimeSeries`, which reaches over the forecast.
        steps: The index of each step.
        lengths: The number of steps in each series, including the future ones.
        values: The values that the model's code sees in `data`.
        visible: The number of steps in each series that are not in the future.
        visible_values: `values`, with NaN after the visible steps.
        is_future: A mask of the steps after the visible ones, other than padding.
    """

    def __init__(self, data: TimeSeries, visible: Ends) -> None:
        self.data = data
        self.steps = np.arange(len(data))[:, None]
        self.lengths = np.reshape(unmasked(data).lengths, (-1, 1, 1))
        self.values = np.asarray(data.values, float).reshape(len(self.lengths), len(data), -1)
        self.visible = np.minimum(np.reshape(visible, (-1, 1, 1)), self.lengths)
        self.visible_values = np.where(self.steps < self.visible, self.values, np.nan)
        self.is_future = (self.steps >= self.visible) & (self.steps < self.lengths)

    def _showing(self, values: Float[np.ndarray, "series steps entries"]) -> TimeSeries:
        return with_shown_values(self.data, values.reshape(self.data.shape))

    def _visible_values_at(self, steps: Int[np.ndarray, "series steps entries"]) -> np.ndarray:
        return np.take_along_axis(self.visible_values, steps.clip(0, len(self.data) - 1), 1)

    def _extreme_values(self, extreme: np.ufunc) -> np.ndarray:
        """Reduces each series' visible values with `extreme`, which is `np.fmin` or `np.fmax`."""
        minima = np.nan_to_num(np.fmin.reduce(self.visible_values, 1, keepdims=True))
        if extreme is np.fmin:
            return minima
        maxima = np.nan_to_num(np.fmax.reduce(self.visible_values, 1, keepdims=True))
        # A constant series has no second value, so its maximum is raised to differ from it.
        return np.where(maxima == minima, maxima + 1, maxima)

    def filled(self, extreme: np.ufunc) -> TimeSeries:
        """Returns the data with each series' largest or smallest value in its future cells."""
        return self._showing(np.where(self.is_future, self._extreme_values(extreme), self.values))

    def swapped(self) -> TimeSeries | None:
        """Returns `filled(np.fmax)`, with its future values swapped for the smallest early ones.

        The latest visible values stay in place, for the lags that read only values that do exist.
        The result is None if there are future cells, but the swap would change none of them.
        """
        maxima = self._extreme_values(np.fmax)
        early_values = np.where(self.steps < (self.visible + 1) // 2, self.visible_values, np.nan)
        order = early_values.argsort(1)
        leads = np.broadcast_to(self.steps - self.visible, early_values.shape)
        # The future step with lead k receives the k-th smallest early value.
        source_steps = np.take_along_axis(order, leads.clip(0), 1)
        small_values = np.take_along_axis(early_values, source_steps, 1)
        is_target = self.is_future & np.isfinite(small_values)
        is_source = order.argsort(1) < is_target.sum(1, keepdims=True)
        if not (is_target & (small_values != maxima)).any() and self.is_future.any():
            return None
        values = np.where(self.is_future | is_source, maxima, self.values)
        return self._showing(np.where(is_target, small_values, values))

    def delayed(self) -> TimeSeries | None:
        """Returns the data with the visible values shifted to each series' last steps.

        The result is None if the latest values are constant, so that a lag would not notice.
        """
        delay = self.lengths - self.visible
        latest = np.where(self.steps >= self.visible - delay - 1, self.visible_values, np.nan)
        is_varying = np.fmax.reduce(latest, 1) > np.fmin.reduce(latest, 1)
        if not is_varying.any() and delay.any():
            return None
        has_value = (self.steps >= delay) & (self.steps < self.lengths)
        delayed_values = self._visible_values_at(self.steps - delay)
        return self._showing(np.where(has_value, delayed_values, np.nan))


def readers_of_the_future(
    model: Model,
    longer: Arguments,
    visible: Sequence[Ends],
    baseline: Trace,
    past: Trace,
    spans: Mapping[str, Span],
) -> list[str]:
    """Returns the names of the sites whose next steps depend on cells after the `visible` ones.

    Args:
        model: A NumPyro model.
        longer: The model's arguments, in which each `TimeSeries` reaches over the forecast.
        visible: For each `TimeSeries`, the number of steps whose values exist.
        baseline: The model's trace on `longer`.
        past: The model's trace on the data that were fitted.
        spans: For each observed series, the steps whose distribution must be right.
    """
    all_cells = list(map(Cells, longer.series, visible))

    def laws_on(series: Iterable[TimeSeries | None]) -> dict[str, Law]:
        """Returns each site's law on `series`, or nothing if one is None or the model fails."""
        series = list(series)
        if any(data is None for data in series):
            return {}
        try:
            with np.errstate(all="ignore"):
                trace = replayed_trace(model, longer.with_series(series), baseline)
                return laws(trace, baseline, past, spans)
        except ValueError:
            return {}

    baseline_laws = laws_on(longer.series)
    laws_at_maxima = laws_on(cells.filled(np.fmax) for cells in all_cells)
    laws_at_minima = laws_on(cells.filled(np.fmin) for cells in all_cells)
    lag_readers: set[str] = set()
    undecided_readers: set[str] = set()  # Each of these reads a summary, a lag, or both.
    for filled_laws in (laws_at_maxima, laws_at_minima):
        changed_futures = _changed_sites(_future, baseline_laws, filled_laws, _TOLERANCE)
        changed_pasts = _changed_sites(_past, baseline_laws, filled_laws, _TOLERANCE)
        undecided_readers |= changed_futures & changed_pasts
        lag_readers |= changed_futures - changed_pasts
    # A site is cleared if either reordering leaves its future as it was. The delay clears a summary
    # of the changes between steps, and the swap clears a summary beside lags that do exist.
    for original_laws, reorder in ((baseline_laws, Cells.delayed), (laws_at_maxima, Cells.swapped)):
        if undecided_readers and (reordered_laws := laws_on(map(reorder, all_cells))):
            changed_futures = _changed_sites(
                _future, original_laws, reordered_laws, _REORDERING_TOLERANCE
            )
            undecided_readers -= original_laws.keys() - changed_futures
    return [name for name in baseline_laws if name in lag_readers | undecided_readers]


def _changed_sites(
    part_of: Callable[[Law], np.ndarray],
    before: dict[str, Law],
    after: dict[str, Law],
    tolerance: float,
) -> set[str]:
    """Returns the names of the sites for which `part_of(law)` differs between two runs."""
    return {
        name
        for name in before.keys() & after.keys()
        if differ(part_of(before[name]), part_of(after[name]), tolerance, before[name].unit)
    }


def _past(law: Law) -> np.ndarray:
    return law.past


def _future(law: Law) -> np.ndarray:
    return law.future


def reads_values(model: Model, arguments: Arguments, trace: Trace) -> bool:
    """Returns True if any density depends on what the model's code reads from `data.values`."""

    def log_densities_at(values: list[Array]) -> list[Array]:
        traced_arguments = arguments.with_series(map(with_shown_values, arguments.series, values))
        return log_densities(replayed_trace(model, traced_arguments, trace))

    try:
        values = [jnp.asarray(data.values) for data in arguments.series]
        return depends_on(log_densities_at, values)
    except ValueError:  # The model fails on traced values, so it reads them with NumPy.
        return True
