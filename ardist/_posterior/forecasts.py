"""The handler that continues a model's observed series."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpyro
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from .._data.containers import Data
from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Model, Site, Trace, convert_data
from .._util.arrays import as_count, is_concrete, with_new_containers
from .plans import Plan


class forecast(Messenger):
    """Beside each observed series `y`, draws its next steps as the site `y_forecast`.

    Use it under `Predictive`, and pass the model the data that it was fitted to. Draws have
    shape `(..., horizon, *step_shape)`, and start from each series' own end.

    A model with latent series runs again on each `TimeSeries`, extended by the horizon. Those keep
    their past, and they and the deterministic sites of each step get a forecast too.

    Args:
        model: A NumPyro model.
        horizon: How many steps to draw.
        covariates: A scenario, `(..., horizon, C)`, or a dict of them by site. It replaces the
            future rows of a `TimeSeries` that has covariates. Otherwise it holds the network's.
    """

    def __init__(
        self, model: Model, horizon: int, *, covariates: Data | dict[str, Data] | None = None
    ) -> None:
        super().__init__(model)
        self.horizon, self.covariates = as_count("horizon", horizon), covariates

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        past, result = _recorded(self.fn, arguments)
        plan = Plan.of(self.fn, arguments, past, self.horizon, self.covariates)
        if plan.needs_a_check(past):
            with jax.core.eval_context(), handlers.block():
                plan = plan.checked(self._concrete(past, arguments))
        if plan.longer is not None:
            for name, draws in plan.draws_on_longer_data(numpyro.prng_key(), past).items():
                numpyro.deterministic(f"{name}_forecast", draws.values)
        for name, d in plan.distributions(past).items():
            numpyro.sample(f"{name}_forecast", d)
        return result

    def _concrete(self, past: Trace, arguments: Arguments) -> Trace:
        """Under `jit` the draws cannot be read, so it takes a point near NumPyro's own start."""
        if is_concrete([(site["value"], site.get("fn")) for site in past.values()]):
            return past
        start = partial(init_to_uniform, radius=0.5)
        with handlers.substitute(substitute_fn=start), handlers.seed(rng_seed=0):
            return _recorded(self.fn, arguments)[0]


class _Recorder(Messenger):
    """Notes each site as the model declared it, since an outer handler may rename or replace it."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.messages: list[tuple[Site, Site]] = []

    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        if msg["type"] in ("sample", "param", "mutable", "deterministic"):
            declared = {
                field: msg[field] for field in ("name", "fn", "is_observed") if field in msg
            }
            self.messages.append((msg, declared | {"type": msg["type"]}))

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "mutable":  # The model is about to change it.
            self.messages[-1][1]["value"] = with_new_containers(msg["value"])


def _recorded(model: Model, arguments: Arguments) -> tuple[Trace, Any]:
    """The model's sites with the values that it received, and its result."""
    recorder, trace = _Recorder(model), Trace()
    result = recorder(*arguments.args, **arguments.kwargs)
    for message, declared in recorder.messages:
        # `do` sends a second message of the same name, whose value the model never gets.
        trace.setdefault(declared["name"], message | declared)
    return trace, result
