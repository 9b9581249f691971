"""Temperature, top-k, top-p and min-p on a finite set of values."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._util import loops
from .._util.parameters import Scalar
from ._interface import Tempering


def temper_logits(
    scores: Float[Array, "*batch classes"], settings: Tempering, log_sizes: Scalar = 0.0
) -> Float[Array, "*batch classes"]:
    """Logits after temperature, then top-k, then top-p, then min-p.

    Class `i` has the log density `scores[i]`, by which it is ranked, over an extent of
    `exp(log_sizes[i])`.
    """
    temperature, classes = settings.temperature, scores.shape[-1]
    possible = scores != -jnp.inf
    shifted = jnp.where(possible, scores - lax.stop_gradient(scores.max(-1, keepdims=True)), 0.0)
    # The processor flushes denormal numbers to zero, so those temperatures are greedy too.
    is_greedy = jnp.abs(temperature) < jnp.finfo(scores.dtype).tiny
    best = jnp.arange(classes) == scores.argmax(-1, keepdims=True)
    logits = shifted / jnp.where(is_greedy, 1.0, temperature) + log_sizes
    logits = jnp.where(jnp.where(is_greedy, best, possible), logits, -jnp.inf)
    valid = (temperature >= 0) & ~jnp.isnan(scores).any(-1, keepdims=True)
    if settings.top_k is not None and settings.top_k < classes:
        kept = _likeliest(scores, jnp.ones(scores.shape, jnp.int32), settings.top_k)
        logits = jnp.where(kept, logits, -jnp.inf)
    if settings.top_p is not None:
        # A set whose mass is p but for rounding has reached p.
        needed = settings.top_p * (1 - 16 * jnp.finfo(scores.dtype).eps)
        kept = _likeliest(scores, jax.nn.softmax(logits), needed)
        logits = jnp.where(kept | (settings.top_p == 1), logits, -jnp.inf)
        valid &= (settings.top_p > 0) & (settings.top_p <= 1)
    if settings.min_p is not None:
        densities = lax.stop_gradient(logits - log_sizes)
        # A share that is `min_p` but for rounding has reached it.
        least = jnp.log(settings.min_p) * (1 + (slack := 16 * jnp.finfo(scores.dtype).eps)) - slack
        logits = jnp.where(densities - densities.max(-1, keepdims=True) >= least, logits, -jnp.inf)
        valid &= (settings.min_p >= 0) & (settings.min_p <= 1)
    return jnp.where(valid, logits, jnp.nan)


def _likeliest(scores: Array, weights: Array, needed: Scalar) -> Bool[Array, "*batch classes"]:
    """The fewest classes whose weights sum to `needed`, by score and then by lower index.

    It bisects on the bits of the lowest score kept: on a CPU that is many times faster than a sort.
    """
    scores, weights = lax.stop_gradient((scores, weights))
    width = jnp.finfo(scores.dtype).bits
    unsigned = np.dtype(f"uint{width}").type
    sign = unsigned(1 << (width - 1))
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0.0, scores), unsigned)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # integers that sort as the floats do

    def weight_of(selected: Array) -> Array:
        return jnp.where(selected, weights, 0).sum(-1, keepdims=True)

    def try_bit(i: Array, lowest: Array) -> Array:
        raised = lowest | (sign >> i.astype(unsigned))
        return jnp.where(weight_of(ranks >= raised) >= needed, raised, lowest)

    lowest = loops.fori_loop(width, try_bit, jnp.zeros_like(ranks[..., :1]))
    tied = jnp.where(ranks == lowest, weights, 0)
    ahead = weight_of(ranks > lowest) + jnp.cumsum(tied, -1) - tied
    return (ranks > lowest) | (ranks == lowest) & (ahead < needed)
