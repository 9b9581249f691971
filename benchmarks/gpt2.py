"""distilgpt2 against the figures of `transformers`, and what truncation adds to its step."""

import json

import jax
import numpy as np

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import data_file, race, show, table
from docs.examples.gpt2 import TOKENS, continuing, load_network

STEPS = 32


def main():
    expected = json.loads(data_file("distilgpt2.json").read_text())
    network, tokens, key = load_network(), expected["tokens"], jax.random.key(0)
    terms = continuing(network, tokens[:1], len(tokens) - 1).step_log_probs(tokens[1:])
    error = np.abs(terms - np.array(expected["step_log_probs_after_first_token"])).max()
    greedy = continuing(network, tokens[:6], 16).sample(key, temperature=0).tolist()
    assert error < 1e-3 and greedy == expected["greedy_16_after_first_6_tokens"], (error, greedy)
    print(f"\nLog-probabilities differ by at most {error:.1g}; the greedy continuation is equal.")

    d = continuing(network, tokens[:1], STEPS)
    # A network that costs nothing leaves the head's own cost.
    logits = d.conditionals(np.resize(tokens, STEPS)).logits[-1]
    free = networks.Window(jax.tree_util.Partial(lambda logits, x: logits + x[0] * 1e-9, logits), 1)
    head = AutoregressiveDistribution(free, heads.Categorical(TOKENS), STEPS)
    times = race(
        {
            "the network, greedy": lambda: d.sample(key, temperature=0),
            "top-k 50 alone": lambda: head.sample(key, top_k=50),
            "top-p 0.9 alone": lambda: head.sample(key, top_p=0.9),
            "both": lambda: head.sample(key, top_k=50, top_p=0.9),
        }
    )
    table(("distilgpt2", "per token"), ((name, show(t / STEPS)) for name, t in times.items()))
