"""Ours beside other libraries, at the same sizes. A peer that is missing is reported as not run."""

from importlib.util import find_spec

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.neural import KEY, made, transformer
from benchmarks.timing import race, seconds, show, table

sample = eqx.filter_jit(lambda d, draws: d.sample(KEY, (draws,)))
log_prob = eqx.filter_jit(lambda d, x: d.log_prob(x))
ADAM = optax.adam(1e-3)


@eqx.filter_jit
def train(d, state, batches):
    """Steps in a compiled loop, as in `fit`. A lone step's time swings with its page faults."""
    weights, rest = eqx.partition(d, eqx.is_inexact_array)

    def step(carry, x):
        weights, state = carry
        grads = jax.grad(lambda w: -eqx.combine(w, rest).log_prob(x).mean())(weights)
        updates, state = ADAM.update(grads, state)
        return (eqx.apply_updates(weights, updates), state), None

    return jax.lax.scan(step, (weights, state), batches)[0]


def jobs_of(d, draws):
    x, state = sample(d, draws), ADAM.init(eqx.filter(d, eqx.is_inexact_array))
    batches = jnp.stack([x] * 20)
    return {
        "`sample`": lambda: sample(d, draws),
        "`log_prob`": lambda: log_prob(d, x),
        "20 training steps": lambda: train(d, state, batches),
    }


def flowjax(draws):
    from flowjax.bijections import Affine, Invert, MaskedAutoregressive
    from flowjax.distributions import StandardNormal, Transformed

    layer = MaskedAutoregressive(KEY, transformer=Affine(), dim=784, nn_width=784, nn_depth=2)
    return jobs_of(Transformed(StandardNormal((784,)), Invert(layer)), draws)


def zuko(draws):
    import zuko

    flow = zuko.flows.MAF(784, transforms=1, hidden_features=(784, 784))
    return {"`sample`": lambda: flow().sample((draws,)).numpy()}


def transformers(draws):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 257, "vocab_size": 256}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()
    start, x = torch.zeros((draws, 1), dtype=int), torch.randint(256, (draws, 256))
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 256, "pad_token_id": 1}
    torch.set_grad_enabled(False)
    return {
        "`sample`": lambda: model.generate(start, attention_mask=start + 1, **options).numpy(),
        "`log_prob`": lambda: model(x, use_cache=False).logits.numpy(),
    }


def first_sample_beside_tfp():
    from tensorflow_probability.substrates.jax import distributions as tfd

    ours = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 256)
    steps = lambda x: tfd.Independent(tfd.Normal(jnp.pad(x, (1, 0))[:-1] / 2, 1.0), 1)  # noqa: E731
    theirs = jax.jit(lambda key: tfd.Autoregressive(steps, jnp.zeros(256)).sample(seed=key))
    return seconds(lambda: ours.sample(KEY)), seconds(lambda: theirs(KEY))


def measure():
    """Rows of the work, the peer, and both times; None if the peer is missing."""
    for workload, peer in ((made, flowjax), (made, zuko), (transformer, transformers)):
        if not find_spec(peer.__name__):
            yield workload.__name__, peer.__name__, None
            continue
        d, draws = workload()
        ours = jobs_of(d, draws)
        for job, theirs in peer(draws).items():
            times = race({"ours": ours[job], "theirs": theirs}, rounds=31)
            yield f"{workload.__name__}, {job}", peer.__name__, tuple(times.values())
    times = first_sample_beside_tfp() if find_spec("tensorflow_probability") else None
    yield "AR(1), 256 steps, first `sample`", "`tfd.Autoregressive`", times


def chart(rows):
    rows = [row for row in rows[::-1] if row[2]]
    figure, ax = plt.subplots(figsize=(9, 3.6), layout="constrained")
    labels = [f"{work} ({peer})".replace("`", "") for work, peer, _ in rows]
    ratios = [theirs / ours for _, _, (ours, theirs) in rows]
    bars = ax.barh(labels, [ratio - 1 for ratio in ratios], left=1, log=True)
    ax.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios], padding=3)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xlabel="the peer's time over ardist's", xlim=(0.3, 2 * max(ratios, default=1)))
    figure.savefig("speed.png", dpi=100)


def main():
    def cells(work, peer, times):
        if times is None:
            return work, peer, "", "not run", ""
        return work, peer, show(times[0]), show(times[1]), f"{times[1] / times[0]:.3g}"

    rows = list(measure())
    table(("work", "peer", "ardist", "the peer", "times faster"), (cells(*row) for row in rows))
    chart(rows)
