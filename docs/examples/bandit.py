"""Do subjects learn from rewards? A hierarchical Q-learner against a biased coin.

The simulated subjects did different numbers of trials, and some choices were forced on them.
"""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy.special import expit

import ardist
from ardist import AutoregressiveDistribution, heads, networks

SUBJECTS, MEANS, SDS = 30, np.array([-0.8, 1.4]), np.array([0.7, 0.35])
rng = np.random.default_rng(0)
# Each subject has a learning rate on the logit scale, and an inverse temperature on the log scale.
true_traits = rng.normal(MEANS, SDS, (SUBJECTS, 2))
trials, true_log_likelihood = [], 0.0
for subject, (logit_rate, log_greed) in enumerate(true_traits):
    values = np.zeros(2)
    for trial in range(rng.integers(100, 201)):
        p_right = expit(np.exp(log_greed) * (values[1] - values[0]))
        forced = rng.random() < 0.2
        choice = int(rng.random() < (0.5 if forced else p_right))
        reward = float(rng.random() < (0.8 if choice == trial // 25 % 2 else 0.2))
        true_log_likelihood += 0 if forced else np.log(p_right if choice else 1 - p_right)
        values[choice] += expit(logit_rate) * (reward - values[choice])
        trials.append((subject, trial, choice, reward, forced))
frame = pd.DataFrame(trials, columns=["subject", "trial", "choice", "reward", "forced"])
frame["free"], names = ~frame["forced"], {"time": "trial", "id": "subject"}
data = ardist.TimeSeries(frame, **names, value="choice", covariates=["reward"])
is_free = ardist.TimeSeries(frame, **names, value="free")


def preference(values, covariates, context):
    """It must not read the trial's reward, which comes after the choice."""
    return context[1] * (values[1] - values[0])


def learn(values, choice, covariates, context):
    updated = values + context[0] * (covariates[0] - values)
    return jnp.where(jnp.arange(2) == choice, updated, values)


def q_learner(traits, data):
    context = jnp.stack([jax.nn.sigmoid(traits[:, 0]), jnp.exp(traits[:, 1])], 1)
    network = networks.Recurrent(preference, learn, jnp.zeros(2))
    return AutoregressiveDistribution(
        network, heads.Bernoulli(), data=data, context=context, scored=is_free
    )


def learner(data):
    means = numpyro.sample("means", dist.Normal(0, 1.5).expand([2]).to_event(1))
    sds = numpyro.sample("sds", dist.HalfNormal(1).expand([2]).to_event(1))
    with numpyro.plate("subject", len(data.ids)):
        offsets = numpyro.sample("offsets", dist.Normal().expand([2]).to_event(1))
        traits = numpyro.deterministic("traits", means + sds * offsets)
        ardist.observe("choice", q_learner(traits, data), data)


def coin(data):
    with numpyro.plate("subject", len(data.ids)):
        network = networks.AR([], numpyro.sample("bias", dist.Normal(0, 0.5)))
        d = AutoregressiveDistribution(network, heads.Bernoulli(), data=data, scored=is_free)
        ardist.observe("choice", d, data)


fits = {}
for model, trials_data in (
    (learner, data),
    (coin, ardist.TimeSeries(frame, **names, value="choice")),
):
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1500)
    mcmc.run(jax.random.key(0), trials_data)
    fits[model.__name__] = ardist.to_arviz(mcmc)
comparison = az.compare(fits)
print(comparison)
print(az.summary(fits["learner"], var_names=["means", "sds"]))

# The references are the simulation's own likelihood and parameters.
assert_allclose(q_learner(true_traits, data).log_prob(data).sum(), true_log_likelihood, rtol=1e-5)
for fit in fits.values():
    assert fit["log_likelihood"]["choice"].shape[-1] == frame["free"].sum()
assert comparison.index[0] == "learner"
assert abs(comparison.loc["coin", "elpd_diff"]) > 10 * comparison.loc["coin", "dse"]
posterior = fits["learner"]["posterior"]
for name, truth in {"means": MEANS, "sds": SDS}.items():
    draws = posterior[name].values[0]
    assert (abs(draws.mean(0) - truth) < 3 * draws.std(0)).all() and (draws.std(0) < 0.25).all()
traits = posterior["traits"].values[0]
low, high = np.quantile(traits, [0.05, 0.95], axis=0)
coverage = np.mean((low < true_traits) & (true_traits < high))
correlations = [np.corrcoef(traits.mean(0)[:, i], true_traits[:, i])[0, 1] for i in range(2)]
print(f"The 90% intervals hold {coverage:.0%} of the subjects' traits.")
print("Their means correlate with the truth by {:.2f} and {:.2f}.".format(*correlations))
assert coverage > 0.8 and min(correlations) > 0.6
