"""Records all that a refit and its forecast depend on, so that the leak test can compare it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from .._numpyro.continuation import continued_trace, replayed_trace
from .._numpyro.series_sites import AutoregressiveSite, Ends, SeriesSite, observed_series
from .._numpyro.sites import Role, Trace, role_of
from .._posterior.laws import differ, laws
from .._posterior.origins import Origin
from .._posterior.posterior import Posterior
from .rolling import Rolling, cropped_first_trace

# With other later values, the terms may come from another program, which rounds differently.
_TERMS_TOLERANCE = 1e-5


class _Quantity(NamedTuple):
    """An array that must not change with the values after the origin."""

    description: str  # as an error message names it
    values: np.ndarray
    tolerance: float = 0


class Baseline:
    """The unchanged model at one origin and one draw, against which its copies are compared."""

    def __init__(self, rolling: Rolling, origin_index: int, horizon: int) -> None:
        self.rolling = rolling
        self.origin_index = origin_index
        self.horizon = horizon
        posterior = self._at_origin(rolling.posterior)
        origin = posterior.origin
        assert origin is not None
        self.past_trace = cropped_first_trace(posterior)
        self.spans = origin.spans(self.past_trace, horizon)
        self.longer_trace = _extended_without_running(origin, self.past_trace)
        if origin.runs_again(self.past_trace):
            longer_arguments = origin.forecast_arguments(posterior.arguments)
            stretches = origin.stretches(self.past_trace, horizon)
            self.longer_trace = continued_trace(
                jax.random.key(0), posterior.model, longer_arguments, self.past_trace, stretches
            )
        self.expected = {
            quantity.description: quantity.values
            for quantity in self._quantities(self.past_trace, self.longer_trace)
        }

    def _at_origin(self, posterior: Posterior) -> Posterior:
        origin = self.rolling.with_posterior(posterior).origin(self.origin_index, self.horizon)
        return posterior.at(origin)

    def first_change(self, perturbed: Posterior) -> str | None:
        """Describes the first quantity that differs in a copy of the model, or returns None."""
        posterior = self._at_origin(perturbed)
        origin = posterior.origin
        assert origin is not None
        with np.errstate(all="ignore"):
            past_trace = cropped_first_trace(posterior)
            if origin.runs_again(past_trace):
                longer_arguments = origin.forecast_arguments(posterior.arguments)
                longer_trace = replayed_trace(posterior.model, longer_arguments, self.longer_trace)
            else:
                longer_trace = _extended_without_running(origin, past_trace)
            for description, values, tolerance in self._quantities(past_trace, longer_trace):
                expected = self.expected.get(description)
                if expected is None or differ(expected, values, tolerance):
                    return description
        return None

    def _quantities(self, past_trace: Trace, longer_trace: Trace) -> Iterator[_Quantity]:
        """Yields all that determines the posterior and the forecast.

        The quantities that make the clearest error messages come first.
        """
        sites = observed_series(past_trace)
        for name, message in past_trace.items():
            if message["type"] != "sample" or role_of(message) is Role.GAPS:
                continue
            scale = 1 if message["scale"] is None else message["scale"]
            yield _Quantity(f"the scale of '{name}'", np.asarray(scale, float))
            if name in sites:
                for description, values in _inputs_before(sites[name], self.spans[name].start):
                    yield _Quantity(f"{description} of '{name}'", np.asarray(values, float))
            else:
                log_probs = message["fn"].log_prob(message["value"])
                yield _Quantity(f"the density of '{name}'", np.asarray(log_probs, float))
        longer_sites = {name: longer_trace[name] for name in sites}
        for name, law in laws(longer_sites, self.longer_trace, self.past_trace, self.spans).items():
            yield _Quantity(f"the earlier terms of '{name}'", law.past, _TERMS_TOLERANCE)
            yield _Quantity(f"the next steps of '{name}'", law.future, _TERMS_TOLERANCE)


def _extended_without_running(origin: Origin, past_trace: Trace) -> Trace:
    """Returns a trace that reaches over the forecast, for a model that need not run again."""
    site = observed_series(past_trace)[origin.site]
    return past_trace | {origin.site: origin.extend_site(site).message}


def _inputs_before(site: SeriesSite, ends: Ends) -> Iterator[tuple[str, ArrayLike]]:
    """Yields each array that a series' first `ends` steps are scored with, and its description."""
    if isinstance(site, AutoregressiveSite):
        for i, parameter in enumerate(jax.tree.leaves(site.d.transform)):
            event_shape = np.shape(parameter)[-site.d.event_dim :]
            varies_by_step = event_shape[:1] == site.layout.position_shape[:1]
            # A parameter that varies by step matters only up to the forecast's end, so it is
            # compared through the terms.
            if not varies_by_step:
                yield f"parameter {i} of the `transform`", parameter
    if site.prefix is not None:
        yield "the `prefix`", site.prefix
    is_past = np.asarray(site.by_entry(site.is_before(ends)))
    yield "the mask", site.mask
    yield "the earlier values", np.where(is_past, site.observation.values, 0)
    for side, bound in zip(("lower", "upper"), site.observation.bounds or ()):
        yield f"the `{side}` bound", np.where(is_past, bound, 0)
