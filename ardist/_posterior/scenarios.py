"""Decides whether a forecast's `covariates` replace a `TimeSeries`' rows, or a network's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._data.containers import Data
from .._data.timeseries.derived import with_future
from .._data.timeseries.record import TimeSeries, facts_of
from .._labelling.future import read_future
from .._labelling.reading import labels_of_series
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite

# A forecast's `covariates` are one scenario for the whole model, or one for each named site.
FutureCovariates = Data | dict[str, Data] | None


class Scenario(NamedTuple):
    """The future covariates that the user passed, sorted by where they go.

    In the methods, `series` lists each `TimeSeries` among the model's arguments, and `sites` holds
    the observed series.

    Attributes:
        by_series: The new future rows of each `TimeSeries`, by its index in `series`.
        by_site: The rows for each network whose covariates come from no such `TimeSeries`, by the
            name of its site.
    """

    by_series: dict[int, Data]
    by_site: dict[str, Data]

    @classmethod
    def of(
        cls, covariates: FutureCovariates, series: list[TimeSeries], sites: dict[str, SeriesSite]
    ) -> Scenario:
        scenario = cls({}, {})
        if covariates is None:
            return scenario
        series_with_covariates = [i for i, data in enumerate(series) if data.covariates is not None]
        if not isinstance(covariates, dict):
            if series_with_covariates:
                return cls(dict.fromkeys(series_with_covariates, covariates), {})
            readers = [name for name, site in sites.items() if _network_reads_covariates(site)]
            # If no site reads covariates, they go to every site, which then says what is wrong.
            covariates = dict.fromkeys(readers if readers else sites, covariates)
        if unknown_names := sorted(covariates.keys() - sites.keys()):
            raise ValueError(
                f"`covariates` names {unknown_names}, but the sites are {list(sites)}."
            )
        for name, rows in covariates.items():
            index = _series_index(sites[name], series)
            if index is None or index not in series_with_covariates:
                _check_rows_can_go_to_network(sites[name])
                scenario.by_site[name] = rows
            elif index not in scenario.by_series:
                scenario.by_series[index] = rows
            elif scenario.by_series[index] is not rows:
                raise ValueError(
                    f"`covariates` has other rows for '{name}' than for another site of the "
                    "same `TimeSeries`. Pass them once."
                )
        return scenario

    def rows_for(self, site: SeriesSite, series: list[TimeSeries]) -> Data | None:
        """Returns the covariates for the next steps of `site`, or None to use the data's."""
        if site.name in self.by_site or not _network_reads_covariates(site):
            return self.by_site.get(site.name)
        index = _series_index(site, series)
        return None if index is None else self.by_series.get(index)

    def extended(self, series: list[TimeSeries], horizon: int) -> list[TimeSeries]:
        """Extends each `TimeSeries` by `horizon` steps, which have the scenario's covariates."""
        return [
            _with_future_rows(data, self.by_series.get(i), horizon).extended(horizon)
            for i, data in enumerate(series)
        ]

    def require_a_reader(self, series: list[TimeSeries], sites: dict[str, SeriesSite]) -> None:
        """Raises an error if no network would read the rows in `by_series`.

        This check is for a forecast that does not run the model again, where nothing else could.
        """
        read_indices = {
            _series_index(site, series)
            for site in sites.values()
            if _network_reads_covariates(site)
        }
        if self.by_series and not read_indices & self.by_series.keys():
            raise ValueError(
                "`covariates` replaces the future rows of the model's `TimeSeries`, but none of "
                f"{list(sites)} reads those. Build the distribution with `data=`, or pass "
                "`covariates` as a dict by site."
            )


def _network_reads_covariates(site: SeriesSite) -> bool:
    return isinstance(site, AutoregressiveSite) and site.d.covariates is not None


def _series_index(site: SeriesSite, series: list[TimeSeries]) -> int | None:
    """Returns the index of the `TimeSeries` that gave `site` its steps, or None."""
    for i, data in enumerate(series):
        if facts_of(data).schedule is site.labels.schedule:
            return i
    return None


def _check_rows_can_go_to_network(site: SeriesSite) -> None:
    """Raises an error if future covariates cannot be passed straight to the network of `site`."""
    if not isinstance(site, AutoregressiveSite):
        raise ValueError(
            f"`covariates` would not reach '{site.name}', which has no network to read them. Give "
            "the model's `TimeSeries` covariates, and read them from `data.covariates`."
        )
    data = site.observation.data
    if site.has_inputs_by_step and data is not None and data.covariates is not None:
        raise ValueError(
            f"`covariates` would replace the future rows of the `TimeSeries` of '{site.name}', "
            "but the model cannot run on those, since it closes over the data. Pass it the "
            "`TimeSeries` as an argument."
        )


def _with_future_rows(data: TimeSeries, covariates: Data | None, horizon: int) -> TimeSeries:
    if covariates is None:
        return data
    lengths = data.lengths if facts_of(data).is_ragged else None
    rows, _ = read_future(covariates, horizon, data.covariates, lengths, labels_of_series(data))
    return with_future(data, np.asarray(rows, float))
