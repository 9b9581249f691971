"""A backtest's forecasts from one origin, at each draw of a refit."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._arviz.predictions import step_axes
from .._data.labels import Labels
from .._data.timeseries.derived import undated, with_blank_future
from .._data.timeseries.record import TimeSeries, rows_of, schedule_of
from .._numpyro.continuation import has_sites_by_step, take_steps
from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import GAPS, Trace, is_latent, observed_series, up_to
from .._posterior.forecasts import forecast
from .._posterior.invalid_draws import failed_paths, failed_values
from .._util.arrays import Mask
from .._util.compiling import quick_jit
from ..distribution import (
    AutoregressiveDistribution,
    events_of,
    labels_of,
    layout_of,
    read_data,
    with_arguments,
    with_events,
)
from .refits import Refits, Shows

Paths = tuple[Array, Mask]  # and which of their entries failed


class Forecaster:
    def __init__(self, refits: Refits, horizon: int) -> None:
        self.refits, self.horizon = refits, horizon
        self._from_the_whole_once = quick_jit(self._from_the_whole)
        self._from_the_past_once = quick_jit(self._from_the_past)

    def __call__(self, origin: int, refit: int, draws: dict[str, Any], key: PRNGKeyArray) -> Paths:
        """`draws` are those of the origin `refit`, whose scales and priors stay."""
        if self.refits.shows is not Shows.PAST or self.refits.name not in self.refits.of_arguments:
            if self.refits.shows is Shows.PAST:
                return self._from_the_whole(origin, refit, draws, key)
            return self._from_the_whole_once(origin, refit, draws, key)
        refits, horizon = self.refits, self.horizon
        fitted = [with_blank_future(data, horizon) for data in refits.past(refit)]
        if has_sites_by_step(refits.trace):
            handler = forecast(refits.posterior.model, horizon)
            handler.forecasts_empty_series = True
            model = replace(refits.with_series(fitted), model=handler, draws=draws)
            model.first_trace()  # which checks that the model can go on
            handler.is_checked = True
            return refits.map(lambda at, _: failed_values(at, refits.name), model, draws, key)
        grown = refits.past(origin, refit)[refits.of_arguments[refits.name]]
        # A series that has not begun stays empty, so that it borrows another's prefix.
        schedule = schedule_of(grown).extended(horizon * (schedule_of(grown).lengths > 0))
        extended = with_blank_future(grown, horizon)._with_rows(schedule, rows_of(grown))
        if (windows := refits.as_windows(fitted)) is not None:
            return self._from_the_past_once(windows, undated(extended), draws, key)
        return self._from_the_past(fitted, extended, draws, key)

    def _from_the_whole(
        self, origin: Any, refit: Any, draws: dict[str, Any], key: PRNGKeyArray
    ) -> Paths:
        name, horizon = self.refits.name, self.horizon
        steps = jnp.asarray(self.refits.cutoffs(origin)[name])[..., None] + jnp.arange(horizon)

        def at_draw(trace: Trace, key: PRNGKeyArray) -> Paths:
            d = observed_series(trace)[name]
            if isinstance(d, Stepwise):  # Past the origin, its latent values follow their prior.
                values = d.sample(key)
                both: tuple = values, failed_paths(d, values)
                return tuple(take_steps(x, steps, len(d.step_shape)) for x in both)  # type: ignore[return-value]
            return _paths(d, trace[name]["value"], steps, key)

        return self.refits.map(at_draw, self.refits.at(refit), draws, key)

    def _from_the_past(
        self,
        fitted: list[TimeSeries],
        extended: TimeSeries,
        draws: dict[str, Any],
        key: PRNGKeyArray,
    ) -> Paths:
        """The model gets the series that it was `fitted` to. `extended` ends with the horizon."""
        name = self.refits.name
        ends = jnp.maximum(extended.lengths, self.horizon)
        steps = ends[..., None] + jnp.arange(-self.horizon, 0)

        def at_draw(trace: Trace, key: PRNGKeyArray) -> Paths:
            site, d = trace[name], observed_series(trace)[name]
            # A series that has begun since the refit moves, which the times would refuse.
            d = with_events(d, events_of(d), labels_of(d).without_times()).replace(
                validate_args=False
            )
            d, values = read_data(with_arguments(d, data=extended), "value", extended)
            if GAPS in site["infer"]:
                at = site["infer"][GAPS].nonzero()
                values = values.at[at].set(site["value"][at])
            return _paths(d, values, steps, key)

        return self.refits.map(at_draw, self.refits.with_series(fitted), draws, key)

    def needs_a_refit(self, origin: int, refit: int) -> bool:
        """Whether the rows between the two origins hold a latent gap or censored value."""
        for name, first_to_see in self.refits.first_to_see.items():
            if (gaps := self.refits.trace[name]["infer"].get(GAPS)) is not None:
                is_new = (first_to_see > refit) & (first_to_see <= origin)
                rank = len(observed_series(self.refits.trace)[name].step_shape)
                if (gaps & is_new[(..., *[None] * rank)]).any():
                    return True
        return False

    def require_no_latent_steps(self) -> None:
        """Between refits the draws stay, so they must say all that the new rows need."""
        refits, trace = self.refits, self.refits.trace
        if not has_sites_by_step(trace):
            return
        if refits.series_arguments:
            names = [k for k in step_axes(refits.posterior, trace) if k not in refits.sizes]
            names = [k for k in names if is_latent(trace[k]) or f"{k}_base" in trace]
        else:
            steps = layout_of(refits.d).steps
            names = [
                k
                for k, site in trace.items()
                if is_latent(site) and steps in np.shape(site["value"])
            ]
        if names or refits.shows is Shows.PAST:
            needs = f"the latent values of {names}" if names else "the model's own parameters"
            raise ValueError(
                f"Between refits, the new rows would need {needs} for each step, which only a fit "
                "gives. Use `refit_every=1`, with a larger `stride` if that is too slow."
            )


def _paths(d: AutoregressiveDistribution, values: Any, steps: Array, key: PRNGKeyArray) -> Paths:
    """Draws of some consecutive `steps` of `d`, given the `values` before them."""
    rows = None
    if d.covariates is not None:
        rows = take_steps(d.covariates, layout_of(d).prefix_size + steps, 1)
        if layout_of(d).covariates_have_gaps:  # A filter's later steps do not depend on those.
            rows = jnp.nan_to_num(rows)
    # Without labels, since the cut may be traced, and some series may not have begun.
    past = with_events(d, events_of(up_to(d, steps[..., 0])), Labels()).replace(validate_args=False)
    future = past.forecast(values, steps.shape[-1], covariates=rows)
    paths = future.sample(key)
    return paths, failed_paths(future, paths)
