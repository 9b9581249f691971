"""Refuses a forecast that indexes an array past its end, where JAX would take the last entry."""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax.experimental import checkify

from .._numpyro.continuation import replayed_trace
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series
from .._numpyro.sites import Model, Trace
from .._util.weights import modules_of
from ..distribution import events_of


def check_indices_of_model(model: Model, longer: Arguments, trace: Trace) -> None:
    """Raises an error if the model indexes out of bounds on `longer`, where it gave `trace`."""

    def run_model() -> None:
        replayed_trace(model, longer, trace)

    if (error := _index_error(run_model)) is not None:
        raise ValueError(
            f"{list(observed_series(trace))} cannot go on: on longer data the model has {error} "
            "Give that array an entry for each step of the forecast, or make it a covariate of the "
            "`TimeSeries`. A latent series must reach as far as every series that reads it."
        )


def has_custom_parts(site: SeriesSite) -> bool:
    """Returns True if the site's network or head holds user code, which may index by step."""
    if not isinstance(site, AutoregressiveSite):
        return False
    modules = modules_of({"network": site.d.network, "head": site.d.head})
    packages = {type(module).__module__.partition(".")[0] for _, module in modules}
    holds_user_function = events_of(site.d).token is not None
    return holds_user_function or not packages <= {"ardist", "equinox"}


def check_indices_of_parts(past: SeriesSite, later: SeriesSite) -> None:
    """Raises an error if a custom network or head indexes out of bounds at the `later` steps.

    A part that does so in the `past` too is taken to rely on JAX's clamping, and passes.
    """
    if not has_custom_parts(past):
        return
    error = _index_error(later.terms)
    if error is not None and _index_error(past.terms) is None:
        raise ValueError(
            f"'{past.name}' cannot go on: at later steps its network or its head has {error} Pass "
            "that array to the distribution as `covariates=`."
        )


def _index_error(run: Callable[[], object]) -> str | None:
    """Returns JAX's message for the first index out of bounds in `run()`, or None."""
    error, _ = jax.jit(checkify.checkify(run, checkify.index_checks))()
    message = error.get()
    return None if message is None else message.strip()
