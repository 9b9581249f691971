"""Defines `forecast`, the NumPyro handler that continues a model's observed series."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import Predictive, init_to_uniform
from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger

from .._data.containers import Data
from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Model, Site, Trace, convert_data
from .._util.arrays import as_count, is_concrete, with_new_containers
from ..heads import AbstractHead
from ..networks import AbstractNetwork
from .plans import Plan

# NumPyro's handlers accept any callable, so these would fail only when the forecast is run.
_CALLABLES_THAT_ARE_NOT_MODELS = Distribution, Predictive, AutoGuide, AbstractNetwork, AbstractHead


class forecast(Messenger):
    """Wraps a NumPyro model, so that it also draws the next steps of each observed series.

    For an observed series `y`, the wrapped model has the new site `y_forecast`, of shape
    `(..., horizon, *step_shape)`. Each series of a panel goes on from its own end. Run the wrapped
    model under `Predictive`, on the data that it was fitted to. After SVI, give `Predictive` its
    `guide=` and `params=` as usual.

    A model that has a latent series, or that computes something for each step, runs a second time,
    with each `TimeSeries` among its arguments extended by the horizon. In that run the latent sites
    keep their past. Every latent or deterministic site that has an entry for each step then gets a
    `<name>_forecast` too, unless it reads `data.values`, as a residual does. Such a model must take
    its sizes from `len(data)`, and its arrays of steps from `data.covariates`.

    `Predictive` runs under `jit`, where a draw that fails gives NaN, or -1 for integers, and cannot
    raise an error. `to_arviz(mcmc, horizon=...)` makes the same forecast, checks it and dates it.

    Args:
        model: The NumPyro model function, and not the `MCMC` or `SVI` that fitted it.
        horizon: How many steps to draw.
        covariates: A scenario of future covariates, of shape `(..., horizon, C)`, or a dict of
            scenarios by site name. If a `TimeSeries` among the model's arguments has covariates,
            the scenario replaces their future rows, in the units of the data. Otherwise it holds
            the rows that the network reads. By default a `TimeSeries` supplies its future rows.

    Examples:
        With a coefficient of 0.5 and almost no noise, each step is half of the one before:

        >>> from numpyro.infer import Predictive
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(y):
        ...     network = networks.AR(numpyro.sample("coef", dist.Normal()))
        ...     d = AutoregressiveDistribution(network, heads.Gaussian(0.001), len(y))
        ...     ardist.observe("y", d, y)
        >>> draws = {"coef": jnp.array([0.5])}  # as from `mcmc.get_samples()`
        >>> predictive = Predictive(ardist.forecast(model, 3), draws)
        >>> paths = predictive(jax.random.key(0), np.array([0.0, 16.0, 8.0]))["y_forecast"]
        >>> paths.round(1).tolist()
        [[4.0, 2.0, 1.0]]
    """

    def __init__(
        self, model: Model, horizon: int, *, covariates: Data | dict[str, Data] | None = None
    ) -> None:
        if not callable(model) or isinstance(model, _CALLABLES_THAT_ARE_NOT_MODELS):
            raise TypeError(
                "`ardist.forecast` wraps a NumPyro model function, but got an object of type "
                f"{type(model).__name__}. To forecast 12 steps from:\n"
                "- an MCMC: `ardist.to_arviz(mcmc, horizon=12)`\n"
                "- an SVI: `ardist.to_arviz(svi, svi_result=result, model_args=(data,), "
                "horizon=12)`\n"
                "- a result of `to_arviz`: `ardist.to_arviz(fit, model=model, model_args=(data,), "
                "horizon=12)`\n"
                "- an AutoregressiveDistribution: `d.forecast(data, 12)`"
            )
        super().__init__(model)
        self.horizon = as_count("horizon", horizon)
        self.covariates = covariates

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        past, result = _run_and_record(self.fn, arguments)
        plan = Plan.of(self.fn, arguments, past, self.horizon, self.covariates)
        if plan.needs_a_check(past):
            with jax.core.eval_context(), handlers.block():
                plan = plan.checked(self._concrete_trace(past, arguments))
        if plan.longer is not None:
            for name, draws in plan.draws_on_longer_data(numpyro.prng_key(), past).items():
                numpyro.deterministic(f"{name}_forecast", draws.values)
        for name, d in plan.distributions(past).items():
            numpyro.sample(f"{name}_forecast", d)
        return result

    def _concrete_trace(self, past: Trace, arguments: Arguments) -> Trace:
        """Returns `past`, or if `jit` hides its values, a trace at a point near NumPyro's start."""
        if is_concrete([(site["value"], site.get("fn")) for site in past.values()]):
            return past
        init_strategy = partial(init_to_uniform, radius=0.5)
        with handlers.substitute(substitute_fn=init_strategy), handlers.seed(rng_seed=0):
            trace, _ = _run_and_record(self.fn, arguments)
        return trace


class _Recorder(Messenger):
    """Records each site as the model declared it, since an outer handler may rename or replace it.

    Attributes:
        messages: For each site, the message that the outer handlers go on to change, and a copy of
            the fields that the model declared.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.messages: list[tuple[Site, Site]] = []

    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        if msg["type"] in ("sample", "param", "mutable", "deterministic"):
            fields = ("name", "fn", "is_observed", "type")
            self.messages.append((msg, {field: msg[field] for field in fields if field in msg}))

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "mutable":  # The model is about to change this state in place.
            _, declared_fields = self.messages[-1]
            declared_fields["value"] = with_new_containers(msg["value"])


def _run_and_record(model: Model, arguments: Arguments) -> tuple[Trace, object]:
    """Runs the model, and returns its sites with the values that it received, and its result."""
    recorder = _Recorder(model)
    result = recorder(*arguments.args, **arguments.kwargs)
    trace: Trace = {}
    for message, declared_fields in recorder.messages:
        # `do` sends a second message of the same name, whose value the model never gets.
        trace.setdefault(declared_fields["name"], message | declared_fields)
    return trace, result
