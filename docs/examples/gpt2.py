"""Loads distilbert/distilgpt2 (350 MB) into `networks.Transformer`, without PyTorch."""

import equinox as eqx
import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from ardist import AutoregressiveDistribution, heads, networks

MODEL, TOKENS, END_OF_TEXT = "distilbert/distilgpt2", 50257, 50256
LAYERS = {
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


def load_network():
    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    saved = {name.removeprefix("transformer."): array for name, array in saved.items()}
    embedding = saved["wte.weight"]
    special = {
        ".encoder.values": embedding[None, None],
        ".start": embedding[END_OF_TEXT],
        ".positions": saved["wpe.weight"],
        ".output.weight": embedding.T,
        ".output.bias": jnp.zeros(TOKENS),
    }

    def pretrained(path, _):
        name = jax.tree_util.keystr(path)
        if name in special:
            return jnp.asarray(special[name])
        layer = f"h.{path[1].idx}.{LAYERS[path[2].name]}" if len(path) == 4 else "ln_f"
        return jnp.asarray(saved[f"{layer}.{path[-1].name}"])

    sizes = {"width": 768, "depth": 6, "num_heads": 12, "max_steps": 1024, "vocab_size": TOKENS}
    shapes = eqx.filter_eval_shape(networks.Transformer, TOKENS, **sizes, key=jax.random.key(0))
    return jax.tree.map_with_path(pretrained, shapes)


def continuing(network, prompt, steps):
    """GPT-2 has no start token: its first row reads the prompt's first token."""
    network = eqx.tree_at(lambda n: n.start, network, network.encoder.embed(jnp.array(prompt[0])))
    return AutoregressiveDistribution(network, heads.Categorical(TOKENS), steps, prefix=prompt[1:])


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = "The joint distribution is a product"
    network, prompt_tokens = load_network(), tokenizer.encode(prompt).ids
    d, key = continuing(network, prompt_tokens, 60), jax.random.key(0)
    texts = {
        "greedy": d.sample(key, temperature=0),
        "beam of 4": d.beam_search(4)[0][0],
        "top-p 0.9": d.sample(key, top_p=0.9),
    }
    for name, tokens in texts.items():
        tokens = tokens.tolist()
        triples = list(zip(tokens, tokens[1:], tokens[2:]))
        print(
            f"\n== {name}: {1 - len(set(triples)) / len(triples):.0%} of its trigrams are repeats"
        )
        print(repr(prompt + tokenizer.decode(tokens)))

    # The reference is the log probability that the library `transformers` gives the prompt.
    log_prob = continuing(network, [END_OF_TEXT], len(prompt_tokens)).log_prob(prompt_tokens)
    assert abs(log_prob - -36.1025) < 0.01
