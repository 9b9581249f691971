"""Defines `PerSeries`, the MCMC kernel that gives each series of a panel its own chain."""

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
from ..._data.timeseries.members import Member, members, single_series
from ..._data.timeseries.record import TimeSeries, facts_of, schedule_of
from ..._numpyro.model_arguments import Arguments
from ..._numpyro.sites import Model
from ..._util.arrays import is_concrete
from ..._util.compiling import quick_jit
from .devices import over_series
from .padding import refuse_reading_the_padding

_MAX_NAMED_SERIES = 20


class PanelState(NamedTuple):
    """The state of every series' chain.

    The fields of `chains` can be read directly from this state too, as `extra_fields` needs.

    Attributes:
        z: The latest draw, with any deterministic sites. It is NaN where a chain could not start.
        chains: NumPyro's states of the chains, stacked, without their keys.
        start_key: The key from which the chains started.
        rng_key: The key for the next step.
    """

    z: dict[str, Array]
    chains: HMCState
    start_key: PRNGKeyArray
    rng_key: PRNGKeyArray

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chains, name)


class PerSeries(MCMCKernel):
    """An MCMC kernel that fits each series of a panel separately, under one compiled program.

    Write the model for one `TimeSeries`, and run `MCMC(PerSeries(NUTS(model)))` on a panel. Each
    series gets its own chain, step size and mass matrix. If the series share no parameters, that is
    faster and mixes better than one NUTS over the panel, where the hardest series sets the step
    size for all.

    In the samples, the axis after the draws counts the series, in the order of `data.ids`. If a
    series' chain fails, a warning names the series and its results are NaN. `to_arviz` and
    `backtest` take the fit, but `lfo` does not.

    The series are split over all the local devices, or over the mesh of `jax.set_mesh`. The draws
    are the same on any number of devices. Each device takes its series in turn, which suits the
    cores of a CPU and would leave most of a GPU idle.

    The model must follow these rules:

    - It takes one `TimeSeries`, and passes that object itself to `observe`. Any other arguments are
      the same for every series.
    - Its series is traced, and padded with NaN to the length of the longest. So it takes any scale
      from the data with `jnp.nanstd` and the like, and reads dates through `ardist.features`.
    - Its gaps are not latent: a filter integrates them out, and independent steps, such as
      `dist.Poisson(rates)`, skip them. Covariates are NaN at a skipped step, so a model of
      independent steps needs `jnp.nan_to_num` on them.

    Args:
        kernel: A `NUTS` or an `HMC` of the model of one series.

    Examples:
        >>> from numpyro.infer import MCMC, NUTS
        >>> frame = pd.DataFrame(
        ...     {"shop": list("aaabb"), "week": [0, 1, 2, 0, 1], "sales": [1.0, 2, 3, 9, 11]}
        ... )
        >>> panel = ardist.TimeSeries(frame, time="week", id="shop", value="sales")
        >>> def model(data):
        ...     level = numpyro.sample("level", dist.Normal(0, 100))
        ...     ardist.observe("sales", dist.Normal(level, 0.5), data)
        >>> kernel = ardist.PerSeries(NUTS(model))
        >>> mcmc = MCMC(kernel, num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), panel)
        >>> levels = mcmc.get_samples()["level"]
        >>> levels.shape  # 200 draws for each of the 2 shops
        (200, 2)
        >>> levels.mean(0).round().tolist()
        [2.0, 10.0]
    """

    def __init__(self, kernel: HMC) -> None:
        if not isinstance(kernel, HMC) or kernel.model is None:
            raise TypeError(
                f"`kernel` must be a `NUTS` or an `HMC` of a model, but got {kernel!r:.80}. Write "
                "`PerSeries(NUTS(model))`."
            )
        self.kernel = kernel
        self.num_warmup = 0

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
        self.num_warmup = num_warmup
        arguments = Arguments(model_args, model_kwargs)
        panel = panel_in(arguments)
        start: Callable[..., PanelState] = partial(self._start_chains, arguments)
        if not is_prng_key(rng_key):  # Vectorised chains have a batch of keys.
            start = jax.vmap(start)
        try:
            state = quick_jit(start)(rng_key, init_params)
        except (TypeError, AttributeError) as error:
            # If the mistake is in the model itself, this raises a clearer error.
            self._start_on_concrete_series(arguments, 0)
            raise TypeError(
                "Under `PerSeries` one program serves all the series, so the model's `TimeSeries` "
                "is traced. Read its values with `jax.numpy`, its dates with `ardist.features`, "
                "and let one of `ardist.filters` take any gaps, which cannot be latent. The error "
                f"was {type(error).__name__}: {error}"
            ) from error
        if not isinstance(panel, Member):
            refuse_reading_the_padding(self.model, arguments, len(panel))
        if not isinstance(state.potential_energy, jax.core.Tracer):
            num_series = len(schedule_of(panel).lengths)
            has_started = np.reshape(_has_started(state.chains), (-1, num_series))
            self._report_failures(arguments, ~has_started.all(0))
        return state

    def sample(
        self, state: PanelState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> PanelState:
        step = partial(self._step_chains, Arguments(model_args, model_kwargs))
        if is_prng_key(state.rng_key):
            return step(state)
        return jax.vmap(step)(state)

    def _start_chains(
        self, arguments: Arguments, key: PRNGKeyArray, init_params: PyTree
    ) -> PanelState:
        def start(data: Member, key: PRNGKeyArray, init_params: PyTree) -> tuple[dict, HMCState]:
            series_arguments = arguments.with_series([data])
            kernel, chain = self._init_kernel(series_arguments, key, init_params)
            return _draw_and_state(kernel, chain, series_arguments)

        start_key, key = jax.random.split(key)
        stacked_series = _stacked_series(arguments)
        start_keys = _key_per_series(start_key, stacked_series)
        draw, chains = over_series(start, stacked_series, start_keys, init_params)
        return PanelState(draw, chains, start_key, key)

    def _step_chains(self, arguments: Arguments, state: PanelState) -> PanelState:
        def step(
            data: Member, chain: HMCState, start_key: PRNGKeyArray, key: PRNGKeyArray
        ) -> tuple[dict, HMCState]:
            series_arguments = arguments.with_series([data])
            # A kernel keeps values that it traced in `init`, such as bounds, so each trace needs a
            # new kernel. The compiler drops the search for a start, whose result is unused.
            kernel, _ = self._init_kernel(series_arguments, start_key, None)
            chain = kernel.sample(chain._replace(rng_key=key), *series_arguments)
            return _draw_and_state(kernel, chain, series_arguments)

        key, step_key = jax.random.split(state.rng_key)
        stacked_series = _stacked_series(arguments)
        start_keys = _key_per_series(state.start_key, stacked_series)
        step_keys = _key_per_series(step_key, stacked_series)
        draw, chains = over_series(step, stacked_series, state.chains, start_keys, step_keys)
        return PanelState(draw, chains, state.start_key, key)

    def _init_kernel(
        self, arguments: Arguments, key: PRNGKeyArray, init_params: PyTree
    ) -> tuple[HMC, HMCState]:
        """Returns a copy of the inner kernel that is set up for one series, and its first state."""
        kernel = self.kernel.wrap_model(lambda model: model)
        return kernel, kernel.init(key, self.num_warmup, init_params, *arguments)

    def _start_on_concrete_series(self, arguments: Arguments, index: int) -> None:
        """Starts one series outside `jit`, where the model's errors can name their cause."""
        panel = panel_in(arguments)
        if not isinstance(panel, Member) and is_concrete(panel):
            self._init_kernel(
                arguments.with_series([single_series(panel, index)]), jax.random.key(0), None
            )

    def _report_failures(self, arguments: Arguments, has_failed: np.ndarray) -> None:
        """Warns of the series whose chains could not start, or raises an error if none could."""
        if not has_failed.any():
            return
        panel = panel_in(arguments)
        first_failure = int(has_failed.argmax())
        cause = "No starting point had a finite density and gradient."
        try:
            self._start_on_concrete_series(arguments, first_failure)
        except (ValueError, RuntimeError, NotImplementedError) as error:
            cause = f"For {schedule_of(panel).describe(first_failure)}: {error}"
        if facts_of(panel).missing_covariate:
            cause += " Covariates are NaN at a gap, so independent steps need `jnp.nan_to_num`."
        if has_failed.all():
            raise ValueError(f"No chain could start. {cause}")
        warnings.warn(
            f"The chains of {describe_series(panel, has_failed)} could not start, so their draws "
            f"are NaN. {cause}",
            stacklevel=2,
        )


def _has_started(chains: HMCState) -> Array:
    """Returns False for each chain whose density or gradient is not finite, as it cannot move."""
    has_started = jnp.isfinite(chains.potential_energy)
    for gradient in jax.tree.leaves(chains.z_grad):
        has_started &= jnp.isfinite(gradient).all(range(has_started.ndim, gradient.ndim))
    return has_started


def _draw_and_state(kernel: HMC, chain: HMCState, arguments: Arguments) -> tuple[dict, HMCState]:
    """Returns one chain's constrained draw, and its state in the form that `PanelState` holds."""
    has_started = _has_started(chain)

    def nan_if_failed(value: Array) -> Array:
        is_real = jnp.issubdtype(jnp.result_type(value), jnp.floating)
        return jnp.where(has_started, value, jnp.nan) if is_real else value

    draw = jax.tree.map(nan_if_failed, kernel.postprocess_fn(*arguments)(chain.z))
    return draw, chain._replace(rng_key=None, diverging=chain.diverging & has_started)


def _key_per_series(key: PRNGKeyArray, stacked_series: Member) -> PRNGKeyArray:
    return jax.random.split(key, len(stacked_series.lengths))


def _stacked_series(arguments: Arguments) -> Member:
    """Returns the series of the panel, padded and stacked. A refit passes them in that form."""
    panel = panel_in(arguments)
    return panel if isinstance(panel, Member) else members(panel)


def panel_in(arguments: Arguments) -> TimeSeries:
    """Returns the one `TimeSeries` among the arguments, which must be a panel, on the host."""
    series = arguments.series
    if len(series) != 1:
        raise TypeError(
            f"`PerSeries` needs one `ardist.TimeSeries` among the arguments of `run`, but got "
            f"{len(series)}. Pass the panel as one, with any other series as its covariates."
        )
    (panel,) = series
    if not isinstance(panel, Member) and len(facts_of(panel).batch_shape) != 1:
        raise ValueError(
            f"`PerSeries` needs a panel with one axis of series, but got {panel!r}, of shape "
            f"{panel.shape}. Read it with `id=`. For one series, use the kernel itself."
        )
    return jax.device_get(panel)


def describe_series(panel: TimeSeries, is_chosen: np.ndarray) -> str:
    """Returns a phrase for a message, which counts and names the chosen series of `panel`."""
    indices = np.flatnonzero(is_chosen)
    names = list(indices if panel.ids is None else panel.ids[indices])
    return f"{len(indices):,} of the {len(is_chosen):,} series, {show(names, _MAX_NAMED_SERIES)},"
