"""Decides what the `covariates` of a forecast replace: a `TimeSeries`' rows, or a network's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._data.timeseries.derived import with_future
from .._data.timeseries.record import TimeSeries, facts_of
from .._labelling.future import read_future
from .._labelling.reading import labels_of_series
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite


class Scenario(NamedTuple):
    """Future covariates, as the user passed them."""

    by_series: dict[int, Any]  # by the place of a `TimeSeries` among the model's arguments
    by_site: dict[str, Any]  # for a network whose covariates come from no such argument

    @classmethod
    def of(
        cls, covariates: Any, series: list[TimeSeries], sites: dict[str, SeriesSite]
    ) -> Scenario:
        scenario = cls({}, {})
        takers = [i for i, data in enumerate(series) if data.covariates is not None]
        if covariates is None:
            return scenario
        if not isinstance(covariates, dict):
            if takers:
                return cls(dict.fromkeys(takers, covariates), {})
            readers = [name for name, site in sites.items() if _network_reads_covariates(site)]
            covariates = dict.fromkeys(readers or sites, covariates)
        if unknown := sorted(covariates.keys() - sites.keys()):
            raise ValueError(f"`covariates` names {unknown}, but the sites are {list(sites)}.")
        for name, rows in covariates.items():
            if (place := _place(sites[name], series)) in takers:
                if scenario.by_series.setdefault(place, rows) is not rows:  # type: ignore[arg-type]
                    raise ValueError(
                        f"`covariates` has other rows for '{name}' than for another site of the "
                        "same `TimeSeries`. Pass them once."
                    )
            else:
                _require_rows_of_its_own(sites[name])
                scenario.by_site[name] = rows
        return scenario

    def rows_for(self, site: SeriesSite, series: list[TimeSeries]) -> Any:
        """The covariates that continue the distribution of `site`, or None for the data's own."""
        if site.name in self.by_site or not _network_reads_covariates(site):
            return self.by_site.get(site.name)
        return self.by_series.get(_place(site, series))  # type: ignore[arg-type]

    def extended(self, series: list[TimeSeries], horizon: int) -> list[TimeSeries]:
        """Each `TimeSeries` with `horizon` more steps, which have the scenario's covariates."""
        return [
            _with_rows(data, self.by_series.get(i), horizon).extended(horizon)
            for i, data in enumerate(series)
        ]

    def require_a_reader(self, series: list[TimeSeries], sites: dict[str, SeriesSite]) -> None:
        """For a forecast that continues the distributions, and does not run the model again."""
        read = {_place(site, series) for site in sites.values() if _network_reads_covariates(site)}
        if self.by_series and not read & self.by_series.keys():
            raise ValueError(
                "`covariates` replaces the future rows of the model's `TimeSeries`, but none of "
                f"{list(sites)} reads those. Build the distribution with `data=`, or pass "
                "`covariates` as a dict by site."
            )


def _network_reads_covariates(site: SeriesSite) -> bool:
    return isinstance(site, AutoregressiveSite) and site.d.covariates is not None


def _place(site: SeriesSite, series: list[TimeSeries]) -> int | None:
    """Which of `series` gave the site its steps."""
    schedules = [facts_of(data).schedule for data in series]
    return next((i for i, known in enumerate(schedules) if known is site.labels.schedule), None)


def _require_rows_of_its_own(site: SeriesSite) -> None:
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


def _with_rows(data: TimeSeries, covariates: Any, horizon: int) -> TimeSeries:
    if covariates is None:
        return data
    lengths = data.lengths if facts_of(data).is_ragged else None
    rows, _ = read_future(covariates, horizon, data.covariates, lengths, labels_of_series(data))
    return with_future(data, np.asarray(rows, float))
