"""Records every fit that a program makes, and says whether each has converged."""

import copy
import math
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, SVI

import ardist
from tests.manual.leaks import run_leak_test

LARGEST_R_HAT, FEWEST_EFFECTIVE_DRAWS, LARGEST_DIVERGENT_SHARE = 1.05, 100, 0.005
# The most that the last tenth of an optimisation may still gain, in nats.
LARGEST_ELBO_GAIN, LARGEST_GAIN_PER_STEP = 0.1, 0.005


class Chains(NamedTuple):
    draws: dict  # Each array has a chain axis and a draw axis.
    is_divergent: np.ndarray
    run_leak_test: Callable | None = None

    def problems(self):
        for site, draws in self.draws.items():
            draws = np.asarray(draws, float)
            if site == "correlation":  # Only the entries below a Cholesky factor's diagonal vary.
                draws = draws[..., *np.tril_indices(draws.shape[-1], -1)]
            with np.errstate(all="ignore"):
                r_hat, effective = split_gelman_rubin(draws), effective_sample_size(draws)
            # The estimate is negative for draws that alternate, which are better than independent.
            effective = np.where(effective < 0, np.inf, effective).min()
            if not (r_hat.max() < LARGEST_R_HAT and effective > FEWEST_EFFECTIVE_DRAWS):
                yield f"'{site}' has R-hat {r_hat.max():.3f} and {effective:.0f} effective draws."
        if self.is_divergent.mean() > LARGEST_DIVERGENT_SHARE:
            yield f"{self.is_divergent.sum()} of {self.is_divergent.size} transitions diverged."


class Variational(NamedTuple):
    losses: np.ndarray
    run_leak_test: Callable | None = None

    def problems(self):
        *_, earlier, last = np.array_split(self.losses, 10)
        gain = earlier.mean() - last.mean()
        standard_error = np.sqrt((earlier.var() + last.var()) / len(last))
        if not gain < LARGEST_ELBO_GAIN + 2 * standard_error:
            yield f"The ELBO rose by {gain:.3g} nats in the last tenth of its steps."


class Training(NamedTuple):
    fitted: ardist.AutoregressiveDistribution
    history: dict

    def problems(self):
        losses = self.history["validation"] or self.history["train"]
        earlier = losses[: -math.ceil(len(losses) / 10)]
        gain = (min(earlier, default=np.inf) - min(losses)) / math.prod(self.fitted.event_shape)
        if not gain < LARGEST_GAIN_PER_STEP:
            yield f"The loss fell by {gain:.3g} nats per step in the last tenth of its epochs."


@contextmanager
def recorded_fits():
    """Gives a list, to which each run of `MCMC`, `SVI` or `ardist.fit` is added."""
    fits, run_mcmc, run_svi, fit = [], MCMC.run, SVI.run, ardist.fit

    def record_chains(mcmc, *args, **kwargs):
        run_mcmc(mcmc, *args, **kwargs)
        draws = mcmc.get_samples(group_by_chain=True)
        # A refit is traced. ardist warns of its divergences, and refuses one that never moves.
        if not isinstance(next(iter(draws.values())), jax.core.Tracer):
            is_divergent = np.asarray(mcmc.get_extra_fields().get("diverging", [False]))
            fits.append(
                Chains(jax.device_get(draws), is_divergent, partial(run_leak_test, copy.copy(mcmc)))
            )

    def record_losses(svi, key, steps, *args, **options):
        result = run_svi(svi, key, steps, *args, **options)
        leak_test = partial(run_leak_test, svi, svi_result=result, model_args=args)
        fits.append(Variational(np.asarray(result.losses, float), leak_test))
        return result

    def record_history(*args, **kwargs):
        fits.append(Training(*(result := fit(*args, **kwargs))))
        return result

    with (
        mock.patch.object(MCMC, "run", record_chains),
        mock.patch.object(SVI, "run", record_losses),
        mock.patch.object(ardist, "fit", record_history),
    ):
        yield fits
