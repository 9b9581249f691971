"""Refuses a model that says something else of a series once that is padded."""

from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

from ..._data.timeseries.members import Member, alone
from ..._data.timeseries.record import schedule_of
from ..._numpyro.model_arguments import Arguments
from ..._numpyro.sites import Model, Site, Trace, is_latent, traced
from ..._util.arrays import is_concrete
from ..laws import cropped, differ, laws

_ATTEMPTS, _TOLERANCE = 3, 1e-3  # in nats: other shapes round otherwise


def refuse_reading_the_padding(model: Model, arguments: Arguments, stacked: Member) -> None:
    """`stacked` holds the members of the panel among the `arguments`.

    Every series runs the same code, so it compares the shortest one that the model takes.
    """
    panel, steps = jax.device_get(arguments.series[0]), stacked.time_index.shape[1]
    lengths = schedule_of(panel).lengths
    if not is_concrete(panel):
        return
    candidates = np.flatnonzero((lengths > 0) & (lengths < steps))
    distinct = np.unique(lengths[candidates], return_index=True)[1]
    with jax.core.eval_context():
        for series in candidates[distinct][:_ATTEMPTS].tolist():
            own = arguments.with_series([alone(panel, series)])
            try:
                by_itself = _trace(model, own, {})
                expected = laws(by_itself, by_itself, by_itself, {})
            except (ValueError, NotImplementedError):  # Its chain fails, and is named for that.
                continue
            if all(np.isfinite(law.past).all() for law in _of_samples(expected, by_itself)):
                member = jax.tree.map(lambda array, series=series: array[series], stacked)
                return _compare(model, arguments.with_series([member]), by_itself, expected)


def _of_samples(by_site: dict[str, Any], trace: Trace) -> list[Any]:
    return [law for name, law in by_site.items() if trace[name]["type"] == "sample"]


def _trace(model: Model, arguments: Arguments, shorter: Trace) -> Trace:
    """At a point near NumPyro's own start, which begins with the values of `shorter`."""

    def value(site: Site) -> Any:
        if not is_latent(site):
            return None
        start = np.array(partial(init_to_uniform, radius=0.5)(site))
        if (
            site["name"] in shorter
            and np.ndim(known := shorter[site["name"]]["value"]) == start.ndim
        ):
            start[tuple(map(slice, np.shape(known)))] = cropped(known, start.shape)
        return jax.device_put(start)

    with handlers.block():
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=value)
        return traced(seeded, arguments, {}, jax.random.key(0))


def _compare(model: Model, padded: Arguments, by_itself: Trace, expected: dict[str, Any]) -> None:
    advice = (
        "`PerSeries` pads each series with NaN, and repeats its last covariates. Use `jnp.nanmean` "
        "and the like on `data.values`, `data.lengths` in place of `len(data)` as a number, and "
        "fixed numbers to scale the covariates."
    )
    try:
        trace = _trace(model, padded, by_itself)
        found = laws(trace, trace, by_itself, {})
    except ValueError as error:
        raise ValueError(f"The model fails on a padded series: {error} {advice}") from error
    for name, law in expected.items():
        is_sample = by_itself[name]["type"] == "sample"
        if is_sample and (name not in found or differ(law.past, found[name].past, _TOLERANCE)):
            raise ValueError(f"The density of '{name}' changes if its series is padded. {advice}")
