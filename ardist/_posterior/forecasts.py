"""The handler that continues a model's observed series."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from .._data.containers import Data
from .._data.timeseries.record import schedule_of
from .._numpyro.continuation import (
    Continuation,
    StepAxis,
    has_sites_by_step,
    refuse_changed_past,
    series_in,
)
from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import Site, Trace, convert_data, is_observed, observed_series, unwrap
from .._util.arrays import as_count, is_concrete
from ..distribution import labels_of


class forecast(Messenger):
    """Beside each observed series `y`, draws its next steps as the site `y_forecast`.

    Use it under `Predictive`, and pass the model the data that it was fitted to. Draws have
    shape `(..., horizon, *step_shape)`, and start from each series' own end.

    A model with latent series runs again on each `TimeSeries`, extended by the horizon. Those keep
    their past, and they and the deterministic sites of each step get a forecast too.

    Args:
        model: A NumPyro model.
        horizon: How many steps to draw.
        covariates: The new rows, `(..., horizon, C)`, or a dict of them by site. A `TimeSeries`
            brings its own.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        horizon: int,
        *,
        covariates: Data | dict[str, Data] | None = None,
    ) -> None:
        super().__init__(model)
        self.horizon, self.covariates = as_count("horizon", horizon), covariates
        self.step_axes: dict[str, StepAxis] = {}  # of the sites that the last run continued
        self.is_checked = False
        self.forecasts_empty_series = False  # for a caller that discards those forecasts

    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        if msg["type"] in ("sample", "param", "deterministic"):
            # An outer handler has yet to rename it, and may take its distribution away.
            self._sites[msg["name"]] = (
                msg,
                {k: msg[k] for k in ("type", "fn", "is_observed") if k in msg},
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        past, result = self._run(args, kwargs)
        observed = observed_series(past)
        rows: Any = self.covariates
        if not isinstance(rows, dict):
            takers = [name for name, d in observed.items() if d.covariates is not None]
            rows = dict.fromkeys(takers or observed, rows)
        if unknown := sorted(rows.keys() - observed.keys()):
            raise ValueError(f"`covariates` names {unknown}, but the sites are {list(observed)}.")
        has_steps = any(isinstance(d, Stepwise) for d in observed.values())
        if has_steps or (series_in((args, kwargs)) and has_sites_by_step(past)):
            futures = self._continued(past, rows, args, kwargs)
        else:
            futures = {}
        for name, d in observed.items():
            if name not in futures:
                d = d.replace(validate_args=False) if self.forecasts_empty_series else d
                future = d.forecast(past[name]["value"], self.horizon, covariates=rows.get(name))
                numpyro.sample(f"{name}_forecast", future)
        for name, values in futures.items():
            numpyro.deterministic(f"{name}_forecast", values)
        return result

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Trace, Any]:
        self._sites: dict[str, tuple[Site, Site]] = {}
        result = super().__call__(*args, **kwargs)
        sites, self._sites = self._sites, {}
        return {name: msg | own for name, (msg, own) in sites.items()}, result

    def _continuation(self, past: Trace, rows: dict[str, Any]) -> Continuation:
        return Continuation(self.fn, past, self.horizon, rows, self.forecasts_empty_series)

    def _continued(
        self, past: Trace, rows: dict[str, Any], args: tuple, kwargs: dict
    ) -> dict[str, Array]:
        """The future of each site that has an entry for each step."""
        if not self.is_checked:
            self._check(past, rows, args, kwargs)
        trace = self._continuation(past, rows).run(numpyro.prng_key(), args, kwargs)
        candidates, self.step_axes = series_in((args, kwargs)), {}
        for name in (name for name in trace if name in past):
            is_innovation = name.endswith("_base") and name.removesuffix("_base") in trace
            d = unwrap(past[name]["fn"])[0] if is_observed(past[name]) else None
            known = None if d is None else labels_of(d).schedule
            own = (
                candidates if known is None else [x for x in candidates if schedule_of(x) == known]
            )
            shapes = jnp.shape(past[name]["value"]), jnp.shape(trace[name]["value"])
            if not is_innovation and (found := StepAxis.of(*shapes, own, self.horizon)):
                self.step_axes[name] = found
        return {k: own.future(trace[k]["value"], self.horizon) for k, own in self.step_axes.items()}

    def _check(self, past: Trace, rows: dict[str, Any], args: tuple, kwargs: dict) -> None:
        """Under `jit` the draws cannot be read, so it takes a point near NumPyro's own start."""
        with jax.ensure_compile_time_eval(), handlers.block():
            key = jax.random.key(0)
            if not is_concrete([site["value"] for site in past.values()]):
                start = partial(init_to_uniform, radius=0.5)
                with handlers.substitute(substitute_fn=start), handlers.seed(rng_seed=0):
                    past, _ = self._run(args, kwargs)
            refuse_changed_past(past, self._continuation(past, rows).run(key, args, kwargs))
