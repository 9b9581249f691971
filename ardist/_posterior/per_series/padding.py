"""Refuses a model whose densities or deterministic values change when its series is padded."""

from __future__ import annotations

from functools import partial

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
from ..._numpyro.sites import Model, Site, Trace, is_latent, trace_model
from ..._util.arrays import is_concrete
from ..._util.compiling import quick_jit
from ..laws import cropped

# The keys are "density" or "value", and the name of a site.
SiteNumbers = dict[tuple[str, str], Array]
_TOLERANCE = 1e-3  # Arrays of other shapes are rounded differently.
_ADVICE = (
    "`PerSeries` pads each series with NaN, and repeats its last covariates. Use `jnp.nanmean` "
    "and the like on `data.values`, `data.lengths` in place of `len(data)` as a number, and fixed "
    "numbers to scale the covariates."
)


def refuse_reading_the_padding(
    model: Model, arguments: Arguments, steps: int, uncut_panel: TimeSeries | None = None
) -> None:
    """Raises an error if the model's results for a series depend on the amount of padding.

    The model runs on every series twice: with the least possible padding, and with much more. The
    longest series has none in the first run, which exposes a model that only reacts to any padding.

    Args:
        model: A NumPyro model of one series.
        arguments: The model's arguments, which hold the panel.
        steps: The length to which the series will be padded in the fit.
        uncut_panel: The panel from which a backtest cut this one, or None.
    """
    panel = jax.device_get(arguments.series[0])
    if not is_concrete(panel) or (schedule_of(panel).lengths == steps).all():
        return

    def run_both(pair: tuple[Member, Member]) -> tuple[SiteNumbers, SiteNumbers]:
        short_data, long_data = pair
        long_trace = _trace_near_start(model, arguments.with_series([long_data]), {})
        short_trace = _trace_near_start(model, arguments.with_series([short_data]), long_trace)
        return _site_numbers(short_trace), _site_numbers(long_trace)

    pairs = members(panel, 0, uncut_panel), members(panel, 2 * len(panel), uncut_panel)
    try:
        with jax.core.eval_context():
            run_all = quick_jit(partial(jax.lax.map, run_both))
            short_numbers, long_numbers = jax.device_get(run_all(pairs))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model fails on a padded series: {error} {_ADVICE}") from error
    for (kind, name), expected in short_numbers.items():
        if _differs(expected, long_numbers.get((kind, name)), is_density=kind == "density"):
            raise ValueError(f"The {kind} of '{name}' changes if its series is padded. {_ADVICE}")


def _trace_near_start(model: Model, arguments: Arguments, long_trace: Trace) -> Trace:
    """Returns the model's trace at a point near NumPyro's default start.

    A latent site that `long_trace` has takes the first entries of its value there instead.
    """

    def value_for(site: Site) -> Array | None:
        if not is_latent(site):
            return None
        start = init_to_uniform(site, radius=0.5)
        if site["name"] not in long_trace:
            return start
        return long_trace[site["name"]]["value"][tuple(map(slice, jnp.shape(start)))]

    with handlers.block():
        model = handlers.substitute(handlers.seed(model, 0), substitute_fn=value_for)
        return trace_model(model, arguments, {}, jax.random.key(0))


def _site_numbers(trace: Trace) -> SiteNumbers:
    """Returns each sample site's log density by step or entry, and each deterministic value."""
    numbers = {}
    for name, site in trace.items():
        if site["type"] == "deterministic" and hasattr(site["value"], "shape"):
            numbers["value", name] = jnp.asarray(site["value"], float)
        elif (series := series_site(site)) is not None:
            numbers["density", name] = series.terms()
        elif site["type"] == "sample":
            numbers["density", name] = single_entries(site["fn"]).log_prob(site["value"])
    return numbers


def _differs(expected: np.ndarray, actual: np.ndarray | None, is_density: bool) -> bool:
    """Returns True unless the first entries of `actual` are close to `expected`.

    The first axis counts the series. The absolute tolerance is in nats for a density. For a value,
    it scales with the largest magnitude in each series.
    """
    if actual is None:
        return True
    actual = cropped(actual, expected.shape)
    if actual.shape != expected.shape:
        return True
    entry_axes = tuple(range(1, expected.ndim))
    is_finite = np.isfinite(expected)
    magnitudes = np.abs(expected).max(entry_axes, keepdims=True, initial=0, where=is_finite)
    atol = _TOLERANCE * (1 if is_density else magnitudes)
    return not np.isclose(actual, expected, _TOLERANCE, atol, equal_nan=True).all()
