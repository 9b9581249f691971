"""Runs a model on longer data, in which every site keeps its past and draws its future."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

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
    """A site has no next steps, for the reason that the message gives."""


class ModelFailed(ValueError):
    """The model's own code raised an error on the longer data, before it reached `site`."""

    def __init__(self, site: str, error: Exception) -> None:
        self.site = site
        super().__init__(
            f"'{site}' cannot go on: the model fails on longer data. Take each size from "
            "`len(data)` or `len(data.time)`, and each array of steps from `data.covariates`. The "
            f"error was {type(error).__name__}: {error}"
        )


class Stretch(NamedTuple):
    """The steps of an observed series that are to be drawn."""

    ends: Ends | None  # None for those that it had in the past
    horizon: int
    covariates: Any = None  # the network's rows for those steps, in place of the model's


class Continuation(Messenger):
    """Gives each site its value in `past`, and draws what the longer data add to its shape.

    An observed series in `stretches` takes its data up to the stretch, and is drawn from there.
    """

    def __init__(
        self, model: Model, past: Trace, stretches: Mapping[str, Stretch], key: PRNGKeyArray
    ) -> None:
        # NumPyro's `scan` takes values from `substitute` alone, and draws the steps that they lack.
        super().__init__(handlers.substitute(model, values_of(past, _is_replayed)))
        self.past, self.stretches, self.key = past, stretches, key

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if (name := msg["name"]) not in self.past:
            raise CannotContinue(
                f"On longer data the model has the site '{name}', which it did not have. Sample "
                "all the steps at one site, as an array."
            )
        convert_data(msg)
        key = jax.random.fold_in(self.key, list(self.past).index(name))
        if (site := series_site(msg)) is not None:
            msg["value"] = self._series(key, site)
        else:
            is_set = is_latent(msg) and msg["value"] is not None
            past = msg["value"] if is_set else self.past[name]["value"]
            msg["value"] = _with_independent_steps(key, name, msg["fn"], past)

    def _series(self, key: PRNGKeyArray, site: SeriesSite) -> Array:
        past = series_site(self.past[site.name])
        assert past is not None
        if site.name in self.stretches:
            ends, horizon, covariates = self.stretches[site.name]
        elif site.d.event_shape == past.d.event_shape:
            return past.value
        else:
            ends, horizon, covariates = Stretch(None, site.layout.steps - past.layout.steps)
        if horizon < 0 or site.d.event_shape[1:] != past.d.event_shape[1:]:
            raise CannotContinue(
                f"'{site.name}' cannot go on: longer data change its event shape from "
                f"{past.d.event_shape} to {site.d.event_shape}. Give it one step for each of the "
                "data's."
            )
        known = _padded(past, site.layout.steps)
        if ends is None:
            ends = past.ends
        else:
            known = jnp.where(site.by_entry(site.is_before(past.ends)), known, site.value)
        if not horizon:
            return known
        try:
            if covariates is None:
                future = site.with_value(known).draw_after(key, ends, horizon).values
            else:
                future = past.d.forecast(past.value, horizon, covariates=covariates).sample(key)
        except NotImplementedError as error:
            raise NotImplementedError(f"'{site.name}' cannot go on. {error}") from error
        leads = np.arange(site.layout.steps) - ends[..., None]
        future = take_steps(future, jnp.maximum(leads, 0), len(site.layout.step_shape))
        return jnp.where(site.by_entry(leads < 0), known, future)


def continued(
    key: PRNGKeyArray,
    model: Model,
    longer: Arguments,
    past: Trace,
    stretches: Mapping[str, Stretch],
) -> Trace:
    """The trace of `model` on the `longer` data, which no outer handler sees."""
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
        samples = [name for name, site in past.items() if site["type"] == "sample"]
        pending = [name for name in samples if name not in tracer.trace and not role_of(past[name])]
        raise ModelFailed((pending or samples[-1:])[0], error) from error


def replayed(model: Model, arguments: Arguments, trace: Trace) -> Trace:
    """The trace of `model` on other `arguments`, with each site's value in `trace`."""
    return continued(jax.random.key(0), model, arguments, trace, {})


def _is_replayed(site: Site) -> bool:
    return is_latent(site) or is_held_fixed(site)


def _padded(site: SeriesSite, steps: int) -> Array:
    index = np.arange(steps).clip(max=site.layout.steps - 1)
    return take_steps(jnp.asarray(site.value), index, len(site.layout.step_shape))


def single_entries(fn: Distribution) -> Distribution:
    """`fn` with all its independent axes as batch axes."""
    while isinstance(fn, NumPyroWrapper):
        fn = fn.base_dist
    return fn


def _with_independent_steps(key: PRNGKeyArray, name: str, fn: Distribution, past: Array) -> Array:
    old, new = jnp.shape(past), fn.shape()
    if len(old) != len(new) or all(a >= b for a, b in zip(old, new)):
        return past
    if (rank := single_entries(fn).event_dim) and old[-rank:] != new[-rank:]:
        raise CannotContinue(
            f"'{name}' cannot go on: its steps are one draw of a "
            f"{type(single_entries(fn)).__name__}. Use an AutoregressiveDistribution, as of "
            "`filters.Trend(scale, initial_scale=...)`, or sum independent steps with `jnp.cumsum`."
        )
    return jnp.asarray(fn.sample(key)).at[tuple(map(slice, old))].set(past)
