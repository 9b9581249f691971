"""A hierarchical Q-learner with forced trials: ardist, NumPyro's `scan`, and Stan.

The Stan program loops over subjects and trials with a vector of values and `categorical_logit`, as
hBayesDM's models of bandits do. A second one is tuned by hand. The method is that of `posteriordb`,
and the smallest ESS is over the four parameters of the population.
"""

import os
from importlib.util import find_spec

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy.special import expit

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.posteriordb import run_ours, run_stan
from benchmarks.timing import show, table

SUBJECTS, TRIALS, DRAWS = 30, 200, 1000
STAN = """
data { int S; int T; array[S] int lengths; array[S, T] int choices; array[S, T] real rewards;
  array[S, T] int is_free; }
parameters { vector[2] means; vector<lower=0>[2] sds; matrix[S, 2] offsets; }
model {
  vector[S] rate = inv_logit(means[1] + sds[1] * offsets[:, 1]);
  vector[S] greed = exp(means[2] + sds[2] * offsets[:, 2]);
  means ~ normal(0, 1.5); sds ~ std_normal(); to_vector(offsets) ~ std_normal();
  for (s in 1:S) { vector[2] values = rep_vector(0, 2); %s } }"""
BY_TRIAL = """for (t in 1:lengths[s]) { int arm = choices[s, t] + 1;
    if (is_free[s, t]) arm ~ categorical_logit(greed[s] * values);
    values[arm] += rate[s] * (rewards[s, t] - values[arm]); }"""
BY_SUBJECT = """int n = 0; int most = sum(is_free[s, :lengths[s]]);
  vector[most] gaps; array[most] int chosen;
  for (t in 1:lengths[s]) { int arm = choices[s, t] + 1;
    if (is_free[s, t]) { n += 1; gaps[n] = values[2] - values[1]; chosen[n] = arm - 1; }
    values[arm] += rate[s] * (rewards[s, t] - values[arm]); }
  chosen ~ bernoulli_logit(greed[s] * gaps);"""


def simulated():
    rng, values, trials = np.random.default_rng(0), np.zeros((SUBJECTS, 2)), []
    logit_rate, log_greed = rng.normal([-0.8, 1.4], [0.7, 0.35], (SUBJECTS, 2)).T
    for trial in range(TRIALS):
        is_free = rng.random(SUBJECTS) > 0.2
        p_right = np.where(is_free, expit(np.exp(log_greed) * np.diff(values)[:, 0]), 0.5)
        choices = rng.binomial(1, p_right)
        rewards = rng.binomial(1, np.where(choices == trial // 25 % 2, 0.8, 0.2)).astype(float)
        chosen = np.arange(SUBJECTS), choices
        values[chosen] += expit(logit_rate) * (rewards - values[chosen])
        trials.append((choices, rewards, is_free))
    columns = (np.stack(column, 1) for column in zip(*trials))
    lengths = rng.integers(TRIALS // 2, TRIALS + 1, SUBJECTS)
    return dict(zip(("choices", "rewards", "is_free"), columns), lengths=lengths)


def rates_and_greeds():
    means = numpyro.sample("means", dist.Normal(0, 1.5).expand([2]).to_event(1))
    sds = numpyro.sample("sds", dist.HalfNormal(1).expand([2]).to_event(1))
    traits = means + sds * numpyro.sample("offsets", dist.Normal().expand([SUBJECTS, 2]).to_event())
    return jax.nn.sigmoid(traits[:, 0]), jnp.exp(traits[:, 1])


def preference(values, covariates, context):
    return context[1] * (values[1] - values[0])


def learn(values, choice, covariates, context):
    updated = values + context[0] * (covariates[0] - values)
    return jnp.where(jnp.arange(2) == choice, updated, values)


def with_ardist(choices, rewards, is_free, lengths):
    d = AutoregressiveDistribution(
        networks.Recurrent(preference, learn, jnp.zeros(2)),
        heads.Bernoulli(),
        TRIALS,
        covariates=rewards[..., None],
        context=jnp.stack(rates_and_greeds(), 1),
        lengths=lengths,
        scored=is_free,
    )
    numpyro.sample("choices", d, obs=choices)


def with_scan(choices, rewards, is_free, lengths):
    rates, greeds = rates_and_greeds()

    def trial(values, given):
        choice, reward, counts = given
        logits = greeds * (values[:, 1] - values[:, 0])
        numpyro.sample("choices", dist.Bernoulli(logits=logits).mask(counts), obs=choice)
        updated = values + rates[:, None] * (reward[:, None] - values)
        return jnp.where(jnp.arange(2) == choice[:, None], updated, values), None

    counts = is_free & (np.arange(TRIALS) < lengths[:, None])
    scan(trial, jnp.zeros((SUBJECTS, 2)), (choices.T, rewards.T, counts.T))


def runs(data):
    for name, model in {"ardist": with_ardist, "NumPyro's `scan`": with_scan}.items():
        draws, *times = run_ours(model, data, DRAWS)
        yield name, [draws[k][..., i] for k in ("means", "sds") for i in (0, 1)], *times
    if not (find_spec("cmdstanpy") and "CMDSTAN" in os.environ):
        return
    data = data | {"S": SUBJECTS, "T": TRIALS, "is_free": data["is_free"].astype(int)}
    for name, loop in {"Stan, by trial": BY_TRIAL, "Stan, tuned": BY_SUBJECT}.items():
        draws, *times = run_stan(STAN % loop, data, DRAWS)
        yield name, [draws[f"{k}[{i}]"] for k in ("means", "sds") for i in (1, 2)], *times


def measure(name, population, running, compiling):
    speed = min(float(az.ess(np.asarray(draws))) for draws in population) / running
    means = ", ".join(f"{draws.mean():.2f}" for draws in population)
    return name, f"{speed:.0f}", show(running), show(compiling), means


def main():
    with jax.enable_x64():
        header = "program", "ESS/s", "running", "compiling", "posterior means"
        table(header, (measure(*run) for run in runs(simulated())))
