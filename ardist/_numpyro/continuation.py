"""Runs a model on longer data, so that every site keeps its past and draws its future."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from .._data.containers import Data
from .model_arguments import Arguments
from .series_sites import Ends, SeriesSite, series_site, take_steps
from .sites import (
    Model,
    NumPyroWrapper,
    Site,
    Trace,
    convert_data,
    is_held_fixed,
    is_latent,
    role_of,
    values_of,
)


class CannotContinue(ValueError):
    """A site cannot be extended into the future. The message gives the reason."""


class ModelFailed(ValueError):
    """The model's code raised an error on the longer data, before it reached the site `site`."""

    def __init__(self, site: str, error: Exception) -> None:
        self.site = site
        super().__init__(
            f"'{site}' cannot go on: the model fails on longer data. Take each size from "
            "`len(data)` or `len(data.time)`, and each array of steps from `data.covariates`. The "
            f"error was {type(error).__name__}: {error}"
        )


class Stretch(NamedTuple):
    """The steps of an observed series that are to be drawn.

    Attributes:
        ends: How many steps of each series are known, after which the draws start. None stands for
            the steps that the series had in the past trace.
        horizon: How many steps are drawn.
        covariates: The network's covariates for the drawn steps, or None to use the model's.
    """

    ends: Ends | None
    horizon: int
    covariates: Data | None = None


class Continuation(Messenger):
    """Gives each site its value in the trace `past`, and draws the entries that longer data add.

    An observed series that is named in `stretches` keeps its data up to the start of its stretch,
    and is drawn from there on.
    """

    def __init__(
        self, model: Model, past: Trace, stretches: Mapping[str, Stretch], key: PRNGKeyArray
    ) -> None:
        # NumPyro's `scan` takes values only from `substitute`, and draws the steps that they lack.
        super().__init__(handlers.substitute(model, values_of(past, _is_replayed)))
        self.past = past
        self.stretches = stretches
        self.key = key

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        name = msg["name"]
        if name not in self.past:
            raise CannotContinue(
                f"On longer data the model has the site '{name}', which it did not have on the "
                "fitted data. Sample all the steps at one site, as an array."
            )
        convert_data(msg)
        key = jax.random.fold_in(self.key, list(self.past).index(name))
        if (site := series_site(msg)) is not None:
            msg["value"] = self._extend_series(key, site)
        else:
            is_substituted = is_latent(msg) and msg["value"] is not None
            past_value = msg["value"] if is_substituted else self.past[name]["value"]
            msg["value"] = _extend_independent_steps(key, name, msg["fn"], past_value)

    def _extend_series(self, key: PRNGKeyArray, site: SeriesSite) -> Array:
        """Returns the value of `site` on the longer data: its known steps, and then draws."""
        past_site = series_site(self.past[site.name])
        assert past_site is not None
        if site.name in self.stretches:
            stretch = self.stretches[site.name]
        elif site.d.event_shape == past_site.d.event_shape:
            return past_site.value
        else:
            stretch = Stretch(None, site.layout.steps - past_site.layout.steps)
        ends, horizon, covariates = stretch
        if horizon < 0 or site.d.event_shape[1:] != past_site.d.event_shape[1:]:
            raise CannotContinue(
                f"'{site.name}' cannot go on: longer data change its event shape from "
                f"{past_site.d.event_shape} to {site.d.event_shape}. Give the site one step for "
                "each step of the data."
            )
        known_values = _padded_values(past_site, site.layout.steps)
        if ends is None:
            ends = past_site.ends
        else:
            is_past = site.by_entry(site.is_before(past_site.ends))
            known_values = jnp.where(is_past, known_values, site.value)
        if not horizon:
            return known_values
        try:
            if covariates is None:
                draws = site.with_value(known_values).draw_after(key, ends, horizon).values
            else:
                future = past_site.d.forecast(past_site.value, horizon, covariates=covariates)
                draws = future.sample(key)
        except NotImplementedError as error:
            raise NotImplementedError(f"'{site.name}' cannot go on. {error}") from error
        # Each series' draws start at the end of that series. The known steps have negative leads.
        leads = np.arange(site.layout.steps) - ends[..., None]
        draws = take_steps(draws, jnp.maximum(leads, 0), len(site.layout.step_shape))
        return jnp.where(site.by_entry(leads < 0), known_values, draws)


def continued_trace(
    key: PRNGKeyArray,
    model: Model,
    longer: Arguments,
    past: Trace,
    stretches: Mapping[str, Stretch],
) -> Trace:
    """Returns the trace of `model` on the `longer` arguments, run under `Continuation`.

    The run is hidden from any outer handlers.
    """
    model_key, draw_key = jax.random.split(key)
    tracer = handlers.trace(
        handlers.seed(Continuation(model, past, stretches, draw_key), model_key)
    )
    try:
        with handlers.block():
            return tracer.get_trace(*longer.args, **longer.kwargs)
    except CannotContinue:
        raise
    except (TypeError, ValueError, LookupError, AssertionError) as error:
        names = [name for name, site in past.items() if site["type"] == "sample"]
        unreached = [name for name in names if name not in tracer.trace and not role_of(past[name])]
        failed_site = unreached[0] if unreached else names[-1]
        raise ModelFailed(failed_site, error) from error


def replayed_trace(model: Model, arguments: Arguments, trace: Trace) -> Trace:
    """Returns the trace of `model` on other `arguments`, with each site at its value in `trace`."""
    return continued_trace(jax.random.key(0), model, arguments, trace, {})


def _is_replayed(site: Site) -> bool:
    return is_latent(site) or is_held_fixed(site)


def _padded_values(site: SeriesSite, steps: int) -> Array:
    """Returns the value of `site` with `steps` steps, repeating the last step as needed."""
    index = np.arange(steps).clip(max=site.layout.steps - 1)
    return take_steps(jnp.asarray(site.value), index, len(site.layout.step_shape))


def single_entries(fn: Distribution) -> Distribution:
    """Strips NumPyro's wrappers from `fn`, so that all its independent axes are batch axes."""
    while isinstance(fn, NumPyroWrapper):
        fn = fn.base_dist
    return fn


def _extend_independent_steps(
    key: PRNGKeyArray, name: str, fn: Distribution, past_value: Array
) -> Array:
    """Returns `past_value`, extended to the shape of `fn` with independent draws."""
    past_shape = jnp.shape(past_value)
    longer_shape = fn.shape()
    if len(past_shape) != len(longer_shape):
        return past_value
    if all(before >= after for before, after in zip(past_shape, longer_shape)):
        return past_value
    event_dim = single_entries(fn).event_dim
    if event_dim and past_shape[-event_dim:] != longer_shape[-event_dim:]:
        raise CannotContinue(
            f"'{name}' cannot go on: its steps are one draw of a "
            f"{type(single_entries(fn)).__name__}. Use an AutoregressiveDistribution, such as that "
            "of `filters.Trend(scale, initial_scale=...)`, or sum independent steps with "
            "`jnp.cumsum`."
        )
    return jnp.asarray(fn.sample(key)).at[tuple(map(slice, past_shape))].set(past_value)
