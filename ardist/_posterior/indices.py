"""Refuses a forecast that indexes an array past its end. JAX would take the last entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import checkify

from .._numpyro.continuation import replayed
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series
from .._numpyro.sites import Model, Trace
from .._util.weights import modules_of
from ..distribution import events_of


def check_indices_of_model(model: Model, longer: Arguments, trace: Trace) -> None:
    """`trace` is the model's on the `longer` data."""
    if (error := _index_error(lambda: replayed(model, longer, trace) and None)) is not None:
        raise ValueError(
            f"{list(observed_series(trace))} cannot go on: on longer data the model has {error} "
            "Give that array an entry for each step of the forecast, or make it a covariate of the "
            "`TimeSeries`. A latent series must reach as far as every series that reads it."
        )


def has_parts_of_the_users(site: SeriesSite) -> bool:
    """Whether its network or its head may read any array by step."""
    if not isinstance(site, AutoregressiveSite):
        return False
    modules = modules_of({"network": site.d.network, "head": site.d.head})
    packages = {type(module).__module__.partition(".")[0] for _, module in modules}
    return events_of(site.d).token is not None or not packages <= {"ardist", "equinox"}


def check_indices_of_parts(past: SeriesSite, later: SeriesSite) -> None:
    """A part that clamps an index in the `past` too is taken to mean that."""
    error = _index_error(later.terms) if has_parts_of_the_users(past) else None
    if error is not None and _index_error(past.terms) is None:
        raise ValueError(
            f"'{past.name}' cannot go on: at later steps its network or its head has {error} Pass "
            "that array to the distribution as `covariates=`."
        )


def _index_error(run: Callable[[], Any]) -> str | None:
    message = jax.jit(checkify.checkify(run, checkify.index_checks))()[0].get()
    return message and message.strip()
