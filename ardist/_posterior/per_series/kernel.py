"""The kernel that gives each series of a panel its own chain."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.infer import HMC
from numpyro.infer.hmc import HMCState
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from ..._data.frames import show
from ..._data.timeseries.members import Member, alone, members
from ..._data.timeseries.record import TimeSeries, facts_of, schedule_of
from ..._numpyro.model_arguments import Arguments
from ..._numpyro.sites import Model
from ..._util.arrays import is_concrete
from ..._util.compiling import quick_jit
from .devices import over_series
from .padding import refuse_reading_the_padding

_MOST_NAMED = 20


class PanelState(NamedTuple):
    """The state of each series' chain. It has the fields of `chains` too, for `extra_fields`.

    Attributes:
        z: The latest draw, with any deterministic sites. It is NaN for a chain without a start.
        chains: NumPyro's states, without their keys.
        start_key: That from which the chains started.
        rng_key: That of the next step.
    """

    z: dict[str, Array]
    chains: HMCState
    start_key: PRNGKeyArray
    rng_key: PRNGKeyArray

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chains, name)


class PerSeries(MCMCKernel):
    """Fits each series of a panel by itself: `MCMC(PerSeries(NUTS(model))).run(key, panel)`.

    The model is written for one `TimeSeries`, and any other arguments are the same for all the
    series. Each has its own chain, step size and mass matrix, under one compiled program. Samples
    have the series as the axis after the draws. The series are split over the devices.

    The model sees its series traced, and padded with NaN to the length of the longest. So take
    scales from it with `jnp.nanstd` and the like. A series whose chain fails is named in a warning,
    and its results are NaN.

    Args:
        kernel: A `NUTS` or an `HMC` of that model.
    """

    def __init__(self, kernel: HMC) -> None:
        if not isinstance(kernel, HMC) or kernel.model is None:
            raise TypeError(
                f"`kernel` must be a `NUTS` or an `HMC` of a model, but got {kernel!r:.80}. Write "
                "`PerSeries(NUTS(model))`."
            )
        self.kernel, self.num_warmup = kernel, 0

    @property
    def model(self) -> Model:
        return self.kernel.model

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return self.kernel.default_fields

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> PerSeries:
        return PerSeries(self.kernel.wrap_model(wrapper))

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: PyTree,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> PanelState:
        self.num_warmup, arguments = num_warmup, Arguments(model_args, model_kwargs)
        panel = panel_in(arguments)
        start = partial(self._start, arguments)
        try:
            state = quick_jit(start if is_prng_key(rng_key) else jax.vmap(start))(
                rng_key, init_params
            )
        except (TypeError, AttributeError) as error:
            self._run_alone(arguments, 0)  # A mistake in the model itself shows best there.
            raise TypeError(
                "Under `PerSeries` one program serves all the series, so the model's `TimeSeries` "
                "is traced. Read its values with `jax.numpy`, its dates with `ardist.features`, "
                "and let one of `ardist.filters` take any gaps, which cannot be latent. The error "
                f"was {type(error).__name__}: {error}"
            ) from error
        if not isinstance(panel, Member):
            refuse_reading_the_padding(self.model, arguments, len(panel))
        if not isinstance(state.potential_energy, jax.core.Tracer):
            by_chain = np.reshape(_has_started(state.chains), (-1, len(schedule_of(panel).lengths)))
            self._report_failures(arguments, ~by_chain.all(0))
        return state

    def sample(
        self, state: PanelState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> PanelState:
        step = partial(self._step, Arguments(model_args, model_kwargs))
        return (step if is_prng_key(state.rng_key) else jax.vmap(step))(state)

    def _start(self, arguments: Arguments, key: PRNGKeyArray, init_params: PyTree) -> PanelState:
        def start(data: Member, key: PRNGKeyArray, init_params: PyTree) -> tuple[dict, HMCState]:
            own = arguments.with_series([data])
            kernel, chain = self._started(own, key, init_params)
            return _draw_and_state(kernel, chain, own)

        start_key, key = jax.random.split(key)
        stacked = _stacked(arguments)
        keys = _by_series(start_key, stacked)
        draw, chains = over_series(start, stacked, keys, init_params)
        return PanelState(draw, chains, start_key, key)

    def _step(self, arguments: Arguments, state: PanelState) -> PanelState:
        def step(
            data: Member, chain: HMCState, start_key: PRNGKeyArray, key: PRNGKeyArray
        ) -> tuple[dict, HMCState]:
            own = arguments.with_series([data])
            # A kernel keeps what it traced at its start, such as bounds, so each trace needs its
            # own. The compiler drops the search for a starting point, whose result is unused.
            kernel, _ = self._started(own, start_key, None)
            return _draw_and_state(kernel, kernel.sample(chain._replace(rng_key=key), *own), own)

        key, step_key = jax.random.split(state.rng_key)
        stacked = _stacked(arguments)
        keys = (_by_series(own, stacked) for own in (state.start_key, step_key))
        draw, chains = over_series(step, stacked, state.chains, *keys)
        return PanelState(draw, chains, state.start_key, key)

    def _started(
        self, arguments: Arguments, key: PRNGKeyArray, init_params: PyTree
    ) -> tuple[HMC, HMCState]:
        kernel = self.kernel.wrap_model(lambda model: model)
        return kernel, kernel.init(key, self.num_warmup, init_params, *arguments)

    def _run_alone(self, arguments: Arguments, series: int) -> None:
        """On concrete data the model raises for what is wrong with them, and names the cause."""
        if not isinstance(panel := panel_in(arguments), Member) and is_concrete(panel):
            self._started(arguments.with_series([alone(panel, series)]), jax.random.key(0), None)

    def _report_failures(self, arguments: Arguments, has_failed: np.ndarray) -> None:
        if not has_failed.any():
            return
        panel, first = panel_in(arguments), int(has_failed.argmax())
        cause = "No starting point had a finite density and gradient."
        try:
            self._run_alone(arguments, first)
        except (ValueError, RuntimeError, NotImplementedError) as error:
            cause = f"For {schedule_of(panel).describe(first)}: {error}"
        if facts_of(panel).missing_covariate:
            cause += " Covariates are NaN at a gap, so single steps need `jnp.nan_to_num` on them."
        if has_failed.all():
            raise ValueError(f"No chain could start. {cause}")
        warnings.warn(
            f"The chains of {named(panel, has_failed)} could not start, so their draws are NaN. "
            f"{cause}",
            stacklevel=2,
        )


def _has_started(chains: HMCState) -> Array:
    """A chain whose density or gradient is not finite at its start stays there."""
    has_started = jnp.isfinite(chains.potential_energy)
    for gradient in jax.tree.leaves(chains.z_grad):
        has_started &= jnp.isfinite(gradient).all(range(has_started.ndim, gradient.ndim))
    return has_started


def _draw_and_state(kernel: HMC, chain: HMCState, arguments: Arguments) -> tuple[dict, HMCState]:
    has_started = _has_started(chain)

    def marked(value: Array) -> Array:
        is_real = jnp.issubdtype(jnp.result_type(value), jnp.floating)
        return jnp.where(has_started, value, jnp.nan) if is_real else value

    draw = jax.tree.map(marked, kernel.postprocess_fn(*arguments)(chain.z))
    return draw, chain._replace(rng_key=None, diverging=chain.diverging & has_started)


def _by_series(key: PRNGKeyArray, stacked: Member) -> PRNGKeyArray:
    return jax.random.split(key, len(stacked.lengths))


def _stacked(arguments: Arguments) -> Member:
    """A refit passes the members themselves."""
    panel = panel_in(arguments)
    return panel if isinstance(panel, Member) else members(panel)


def panel_in(arguments: Arguments) -> TimeSeries:
    """The one `TimeSeries` among the arguments, on the host."""
    if len(series := arguments.series) != 1:
        raise TypeError(
            f"`PerSeries` needs one `ardist.TimeSeries` among the arguments of `run`, but got "
            f"{len(series)}. Pass the panel as one, with any other series as its covariates."
        )
    if not isinstance(panel := series[0], Member) and len(facts_of(panel).batch_shape) != 1:
        raise ValueError(
            f"`PerSeries` needs a panel with one axis of series, but got {panel!r}, of shape "
            f"{panel.shape}. Read it with `id=`. For one series, use the kernel itself."
        )
    return jax.device_get(panel)


def named(panel: TimeSeries, is_chosen: np.ndarray) -> str:
    """Some series of a panel, for a message."""
    places = np.flatnonzero(is_chosen)
    names = list(places if panel.ids is None else panel.ids[places])
    return f"{len(places):,} of the {len(is_chosen):,} series, {show(names, _MOST_NAMED)},"
