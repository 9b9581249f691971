"""Refuses a model that says something else of a series once that is padded."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers
from numpyro.infer import init_to_uniform

from ..._data.timeseries.members import Member, members
from ..._data.timeseries.record import TimeSeries, schedule_of
from ..._numpyro.continuation import single_entries
from ..._numpyro.model_arguments import Arguments
from ..._numpyro.series_sites import series_site
from ..._numpyro.sites import Model, Site, Trace, is_latent, traced
from ..._util.arrays import is_concrete
from ..._util.compiling import quick_jit
from ..laws import cropped

Numbers = dict[tuple[str, str], Array]  # by their kind, and the name of their site
_TOLERANCE = 1e-3  # Other shapes round otherwise.
_ADVICE = (
    "`PerSeries` pads each series with NaN, and repeats its last covariates. Use `jnp.nanmean` "
    "and the like on `data.values`, `data.lengths` in place of `len(data)` as a number, and fixed "
    "numbers to scale the covariates."
)


def refuse_reading_the_padding(
    model: Model, arguments: Arguments, steps: int, whole: TimeSeries | None = None
) -> None:
    """Runs the model on every series with as little padding as can be, and with much more.

    The longest series has none in the first run, so a model that only notices padding shows too.

    Args:
        model: It is written for one series.
        arguments: They hold the panel.
        steps: The length to which the series will be padded.
        whole: The panel from which this one was cut, if it was.
    """
    panel = jax.device_get(arguments.series[0])
    if not is_concrete(panel) or (schedule_of(panel).lengths == steps).all():
        return

    def of_one(pair: tuple[Member, Member]) -> tuple[Numbers, Numbers]:
        longer = _trace(model, arguments.with_series([pair[1]]), Trace())
        shorter = _trace(model, arguments.with_series([pair[0]]), longer)
        return _numbers(shorter), _numbers(longer)

    pairs = members(panel, 0, whole), members(panel, 2 * len(panel), whole)
    try:
        with jax.core.eval_context():
            expected, found = jax.device_get(quick_jit(partial(jax.lax.map, of_one))(pairs))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model fails on a padded series: {error} {_ADVICE}") from error
    for (kind, name), numbers in expected.items():
        if _changes(numbers, found.get((kind, name)), kind == "density"):
            raise ValueError(f"The {kind} of '{name}' changes if its series is padded. {_ADVICE}")


def _trace(model: Model, arguments: Arguments, longer: Trace) -> Trace:
    """At a point near NumPyro's own start, or else at the first entries of that of `longer`."""

    def value(site: Site) -> Any:
        if not is_latent(site):
            return None
        start = init_to_uniform(site, radius=0.5)
        if site["name"] not in longer:
            return start
        return longer[site["name"]]["value"][tuple(map(slice, jnp.shape(start)))]

    with handlers.block():
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=value)
        return traced(seeded, arguments, {}, jax.random.key(0))


def _numbers(trace: Trace) -> Numbers:
    """The log density of each step or entry of a sample, and the value of a deterministic site."""
    numbers = {}
    for name, site in trace.items():
        if site["type"] == "deterministic" and hasattr(site["value"], "shape"):
            numbers["value", name] = jnp.asarray(site["value"], float)
        elif site["type"] == "sample" and (series := series_site(site)) is not None:
            numbers["density", name] = series.terms()
        elif site["type"] == "sample":
            numbers["density", name] = single_entries(site["fn"]).log_prob(site["value"])
    return numbers


def _changes(expected: np.ndarray, found: np.ndarray | None, is_density: bool) -> bool:
    """The first axis counts series. Densities are in nats, and values in each series' units."""
    if found is None or (found := cropped(found, expected.shape)).shape != expected.shape:
        return True
    entries = tuple(range(1, expected.ndim))
    size = np.abs(expected).max(entries, keepdims=True, initial=0, where=np.isfinite(expected))
    least = _TOLERANCE * (1 if is_density else size)
    return not np.isclose(found, expected, _TOLERANCE, least, equal_nan=True).all()
