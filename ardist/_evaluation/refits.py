"""A fitted model's posterior given only its first steps, compiled once for every origin."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.infer import MCMC, SVI
from numpyro.primitives import Messenger

from .._data.timeseries.derived import MaskedSeries, since, undated
from .._data.timeseries.record import TimeSeries, facts_of, schedule_of
from .._numpyro.continuation import map_series, series_in
from .._numpyro.latent_gaps import Gaps
from .._numpyro.sites import (
    GAPS,
    Site,
    convert_data,
    is_latent,
    is_observed,
    observed_series,
    rewrap,
    unwrap,
    up_to,
)
from .._posterior.fitters import Sampling, Variational
from .._posterior.posterior import Posterior, check_starts
from .._util.arrays import as_key, is_float
from .._util.compiling import quick_jit
from ..distribution import AutoregressiveDistribution, labels_of, layout_of
from .origins import Origins, steps_before

# A model that cannot run on some form of its data raises one of these.
CANNOT_RUN = TypeError, ValueError, LookupError


class Shows(Enum):
    """What the model's own code sees of each `TimeSeries` at an origin."""

    ALL = auto()  # the whole of it, since the model takes nothing from the later values
    MASKED = auto()  # NaN from the origin on, in traced arrays of the whole's shapes
    PAST = auto()  # `before` the origin, which compiles again at each


class _ScoreBefore(Messenger):
    """Scores each named site only before its cutoff, which is traced so that no shape changes."""

    def __init__(self, model: Callable[..., Any], cutoffs: dict[str, Array]) -> None:
        super().__init__(model)
        self.cutoffs = cutoffs

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        convert_data(msg)
        name = msg["name"]
        if isinstance(msg["fn"], Gaps) and name.removesuffix("_missing") in self.cutoffs:
            msg["fn"] = msg["fn"].scored_before(self.cutoffs[name.removesuffix("_missing")])
        elif name in self.cutoffs and (d := unwrap(msg["fn"])[0]) is not None:
            msg["fn"] = rewrap(msg["fn"], up_to(d, self.cutoffs[name]))


def _holds_a_series(site: Site) -> bool:
    def is_ours(node: object) -> bool:
        return isinstance(node, AutoregressiveDistribution)

    return is_observed(site) and any(map(is_ours, jax.tree.leaves(site["fn"], is_ours)))


def _observes(site: Site, d: AutoregressiveDistribution, data: TimeSeries) -> bool:
    """Whether a site was handed the argument `data`, and so is cut when that is."""
    if labels_of(d).schedule is not schedule_of(data):
        return False
    gaps = site["infer"].get(GAPS, False)
    observed, expected = (np.where(gaps, np.nan, x) for x in (site["value"], data.values))
    # Sorted, since the distribution may have the columns in another order.
    return np.allclose(np.sort(observed, None), np.sort(expected, None), atol=0, equal_nan=True)


class Refits:
    """Every observed series is cut. `site` is the one whose steps count the origins."""

    def __init__(
        self,
        key: PRNGKeyArray,
        fit: MCMC | SVI,
        site: str | None,
        window: int | None = None,
        **of_svi: Any,
    ) -> None:
        if of_svi and not isinstance(fit, SVI):
            raise TypeError(f"Only an `SVI` takes the arguments {list(of_svi)}.")
        self.method = Variational(key, fit, **of_svi) if isinstance(fit, SVI) else Sampling(fit)
        self.posterior, self.window, self.divergences = self.method.posterior, window, 0
        self.keys = jax.random.split(as_key(key), self.method.runs)
        self.trace = self.posterior.first_trace()
        series = observed_series(self.trace)
        site = next(iter(series)) if site is None and len(series) == 1 else site
        if site is None or site not in series:
            raise ValueError(f"`site` must be one of {list(series)}, but got {site!r}.")
        self.name, self.d = site, series[site]
        if hidden := [n for n, s in self.trace.items() if n not in series and _holds_a_series(s)]:
            raise NotImplementedError(
                f"A refit cannot cut the series inside {hidden}, which is a "
                f"{type(self.trace[hidden[0]]['fn']).__name__}. Observe each series by itself."
            )
        if any(d.order is not None and (np.diff(d.order) != 1).any() for d in series.values()):
            raise NotImplementedError("A refit needs the default `order`, which has a future.")
        check_starts(self.trace)
        self.sizes = {name: layout_of(d).steps for name, d in series.items()}
        self.origins = Origins.of(self.d)
        self.first_to_see = {name: self.origins.of_site(name, d) for name, d in series.items()}
        self.series_arguments = series_in((self.posterior.args, self.posterior.kwargs))
        if self.series_arguments and labels_of(self.d).schedule is None:
            raise ValueError(
                f"The model has a `TimeSeries` among its arguments, but '{site}' does not observe "
                "one, so it cannot be cut by date. Pass that to `ardist.observe`, not its `values`."
            )
        self.shows = Shows.ALL if window is None else Shows.PAST
        # For each site that observes one of `series_arguments`, which of them that is.
        self.of_arguments = {
            name: i
            for name in series
            for i, data in enumerate(self.series_arguments)
            if _observes(self.trace[name], series[name], data)
        }
        if window is not None and (others := sorted(series.keys() - self.of_arguments.keys())):
            raise ValueError(
                f"`window` cuts each `TimeSeries` among the model's arguments, but {others} "
                "observe other data. Read those with `ardist.TimeSeries`."
            )
        self.posterior.require_draws(lambda at: at[site]["fn"].log_prob(at[site]["value"]))
        self.latent = [
            k for k, site in self.trace.items() if is_latent(site) or site["type"] == "param"
        ]
        self._run_once = quick_jit(self._run)

    def cutoffs(self, origin: Any) -> dict[str, Any]:
        """For each observed site, how many steps of each series come before the origin."""
        return {name: steps_before(own, origin) for name, own in self.first_to_see.items()}

    def past(self, origin: int, refit: int | None = None) -> list[TimeSeries]:
        """Each `TimeSeries` as it stood at an origin, from the start of the last refit's window."""
        time = self.origins.timeline.time  # type: ignore[union-attr]
        found = [data.before(time[origin]) for data in self.series_arguments]
        first = 0 if self.window is None else (refit or origin) - self.window
        return [since(data, time[first]) if first > 0 else data for data in found]

    def with_series(self, series: list[TimeSeries]) -> Posterior:
        remaining, arguments = iter(series), (self.posterior.args, self.posterior.kwargs)
        args, kwargs = map_series(lambda _: next(remaining), arguments)
        return replace(self.posterior, args=args, kwargs=kwargs)

    def at(self, origin: Any, shows: Shows | None = None) -> Posterior:
        """The model with the arguments that it gets at an origin."""
        if (shows := shows or self.shows) is not Shows.MASKED:
            return self.posterior if shows is Shows.ALL else self.with_series(self.past(origin))

        def masked(data: TimeSeries) -> TimeSeries:
            seen = self.origins.first_to_see("data", schedule_of(data).timeline, len(data))
            return MaskedSeries.of(data, steps_before(seen, origin))

        return self.with_series(list(map(masked, self.series_arguments)))

    def _run(self, origin: Any, series: list | None, key: PRNGKeyArray, start: PyTree) -> tuple:
        """With `series`, which are cut already, the model gets those."""
        cutoffs = self.cutoffs(origin)
        if series is not None:
            cutoffs = {k: steps for k, steps in cutoffs.items() if k not in self.of_arguments}
        given = self.at(origin) if series is None else self.with_series(series)
        draws, divergences = self.method.run(
            partial(_ScoreBefore, cutoffs=cutoffs), given, key, start
        )
        return {name: draws[name] for name in self.latent if name in draws}, divergences

    def _runner(self, origin: int) -> Callable[..., tuple]:
        if self.shows is not Shows.PAST:
            return lambda key, run: self._run_once(origin, None, key, self.method.start(run))
        series = self.past(origin)
        if (windows := self.as_windows(series)) is not None:
            return lambda key, _: self._run_once(origin, windows, key, None)
        compiled = quick_jit(partial(self._run, origin, series))
        return lambda key, _: compiled(key, None)

    def as_windows(self, series: list[TimeSeries]) -> list[TimeSeries] | None:
        """The series in a form that all origins share one program for, if the model runs on it."""
        if self.window is None or any(facts_of(data).prefix_gaps is not None for data in series):
            return None
        windows = list(map(undated, series))
        try:
            jax.eval_shape(
                lambda own: replace(self.with_series(own), draws={}).first_trace() and None, windows
            )
        except (*CANNOT_RUN, AttributeError):
            return None
        return windows

    def given_all(self) -> dict[str, np.ndarray]:
        return {k: np.asarray(x) for k, x in self.posterior.draws.items() if k in self.latent}

    def given_steps_before(self, origin: int) -> dict[str, np.ndarray]:
        """Draws with chain and draw axes."""
        run = self._runner(origin)
        keys = (jax.random.fold_in(key, origin) for key in self.keys)
        chains, divergences = zip(*(run(key, i) for i, key in enumerate(keys)))
        draws = jax.tree.map(lambda *each: np.concatenate(each), *chains)
        self.divergences += int(sum(divergences))
        reals = [v for v in draws.values() if is_float(v) and v.shape[1] >= 50]
        moved = [(np.abs(v - v[:, :1]) > 0).reshape(len(v), -1).any(1) for v in reals]
        if isinstance(self.method, Sampling) and reals and not np.any(moved, 0).all():
            raise ValueError(
                f"A chain of the refit at step {origin} never moved. Let the kernel adapt its step "
                "size in a longer warm-up, or give it an `init_strategy` with a finite density."
            )
        return draws

    def map(
        self, fn: Callable[..., Any], given: Posterior, draws: dict[str, Array], key: PRNGKeyArray
    ) -> Any:
        shape = np.shape(next(iter(draws.values())))[:2]
        return replace(given, draws=draws, sample_shape=shape).map(fn, key)

    def report(self) -> None:
        if self.divergences:
            warnings.warn(f"The refits had {self.divergences} divergent transitions.", stacklevel=3)
