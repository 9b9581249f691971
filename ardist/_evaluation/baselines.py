"""All that a refit and its forecast rest on, for the leak test to compare."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._numpyro.continuation import continued, replayed
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series
from .._numpyro.sites import Role, Trace, role_of
from .._posterior.laws import differ, laws
from .._posterior.origins import Origin
from .._posterior.posterior import Posterior
from .rolling import Rolling, first_trace

# Other later values may give the terms another program, which rounds otherwise.
_TERMS_TOLERANCE = 1e-5


class Baseline:
    """The model at one origin and one draw, against which its copies are compared."""

    def __init__(self, rolling: Rolling, index: int, horizon: int) -> None:
        self.rolling, self.index, self.horizon = rolling, index, horizon
        posterior = self._at_origin(rolling.posterior)
        self.past, origin = first_trace(posterior), posterior.origin
        assert origin is not None
        self.spans, self.longer = origin.spans(self.past, horizon), _moved(origin, self.past)
        if origin.runs_again(self.past):
            longer, stretches = (
                origin.longer(posterior.arguments),
                origin.stretches(self.past, horizon),
            )
            self.longer = continued(
                jax.random.key(0), posterior.model, longer, self.past, stretches
            )
        self.expected = dict(self._facts(self.past, self.longer))

    def _at_origin(self, posterior: Posterior) -> Posterior:
        return posterior.at(self.rolling.with_posterior(posterior).origin(self.index, self.horizon))

    def first_change(self, copy: Posterior) -> str | None:
        """What differs in a copy of the model, as an error would name it."""
        posterior = self._at_origin(copy)
        origin = posterior.origin
        assert origin is not None
        with np.errstate(all="ignore"):
            if origin.runs_again(past := first_trace(posterior)):
                longer = replayed(posterior.model, origin.longer(posterior.arguments), self.longer)
            else:
                longer = _moved(origin, past)
            for name, (values, tolerance) in self._facts(past, longer):
                if name not in self.expected or differ(self.expected[name][0], values, tolerance):
                    return name
        return None

    def _facts(self, past: Trace, longer: Trace) -> Iterator[tuple[str, tuple[np.ndarray, float]]]:
        """All that the posterior and the forecast are made of, the plainest first."""
        sites = observed_series(past)
        for name, message in past.items():
            if message["type"] != "sample" or role_of(message) is Role.GAPS:
                continue
            scale = 1 if message["scale"] is None else message["scale"]
            yield f"the scale of '{name}'", (np.asarray(scale, float), 0)
            if name in sites:
                for what, values in _inputs(sites[name], self.spans[name].start):
                    yield f"{what} of '{name}'", (np.asarray(values, float), 0)
            else:
                terms = message["fn"].log_prob(message["value"])
                yield f"the density of '{name}'", (np.asarray(terms, float), 0)
        series = {name: longer[name] for name in sites}
        for name, law in laws(series, self.longer, self.past, self.spans).items():
            yield f"the earlier terms of '{name}'", (law.past, _TERMS_TOLERANCE)
            yield f"the next steps of '{name}'", (law.future, _TERMS_TOLERANCE)


def _moved(origin: Origin, past: Trace) -> Trace:
    """A trace that reaches over the forecast, for a model that need not run again."""
    return past | {origin.site: origin.moved(observed_series(past)[origin.site]).message}


def _inputs(site: SeriesSite, ends: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(site, AutoregressiveSite):
        for i, parameter in enumerate(jax.tree.leaves(site.d.transform)):
            by_step = np.shape(parameter)[-site.d.event_dim :][:1] == site.layout.position_shape[:1]
            if not by_step:  # The terms cover one that is, and only up to the forecast's end.
                yield f"parameter {i} of the `transform`", parameter
    if site.prefix is not None:
        yield "the `prefix`", site.prefix
    is_past = np.asarray(site.by_entry(site.is_before(ends)))
    yield "the mask", site.mask
    yield "the earlier values", np.where(is_past, site.observation.values, 0)
    for side, bound in zip(("lower", "upper"), site.observation.bounds or ()):
        yield f"the `{side}` bound", np.where(is_past, bound, 0)
