"""Applies temperature, top-k, top-p and min-p to the logits of a finite set of values."""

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
    """Returns the logits after temperature, then top-k, then top-p, then min-p.

    Args:
        scores: The log density of each class, by which the classes are ranked. For ordinary
            classes these are the logits.
        settings: The temperature and the truncations.
        log_sizes: The log of the extent over which each class has that density, such as the
            width of a histogram's bin.

    Returns:
        Unnormalised log masses, with -inf for each class that is cut. They are all NaN if a score
        is NaN, or if a setting is out of its range.
    """
    temperature = settings.temperature
    num_classes = scores.shape[-1]
    rounding_slack = 16 * jnp.finfo(scores.dtype).eps
    is_possible = scores != -jnp.inf
    shifted_scores = jnp.where(
        is_possible, scores - lax.stop_gradient(scores.max(-1, keepdims=True)), 0.0
    )
    # The processor flushes denormal numbers to zero, so a denormal temperature is greedy too.
    is_greedy = jnp.abs(temperature) < jnp.finfo(scores.dtype).tiny
    is_best = jnp.arange(num_classes) == scores.argmax(-1, keepdims=True)
    logits = shifted_scores / jnp.where(is_greedy, 1.0, temperature) + log_sizes
    logits = jnp.where(jnp.where(is_greedy, is_best, is_possible), logits, -jnp.inf)
    is_valid = (temperature >= 0) & ~jnp.isnan(scores).any(-1, keepdims=True)
    if settings.top_k is not None and settings.top_k < num_classes:
        is_kept = _is_among_likeliest(scores, jnp.ones(scores.shape, jnp.int32), settings.top_k)
        logits = jnp.where(is_kept, logits, -jnp.inf)
    if settings.top_p is not None:
        # A set whose mass falls short of `top_p` only by rounding counts as reaching it.
        target_mass = settings.top_p * (1 - rounding_slack)
        is_kept = _is_among_likeliest(scores, jax.nn.softmax(logits), target_mass)
        logits = jnp.where(is_kept | (settings.top_p == 1), logits, -jnp.inf)
        is_valid &= (settings.top_p > 0) & (settings.top_p <= 1)
    if settings.min_p is not None:
        log_densities = lax.stop_gradient(logits - log_sizes)
        # A ratio that falls short of `min_p` only by rounding counts as reaching it.
        min_log_ratio = jnp.log(settings.min_p) * (1 + rounding_slack) - rounding_slack
        is_kept = log_densities - log_densities.max(-1, keepdims=True) >= min_log_ratio
        logits = jnp.where(is_kept, logits, -jnp.inf)
        is_valid &= (settings.min_p >= 0) & (settings.min_p <= 1)
    return jnp.where(is_valid, logits, jnp.nan)


def _is_among_likeliest(
    scores: Array, weights: Array, target: Scalar
) -> Bool[Array, "*batch classes"]:
    """Marks the fewest top-scoring classes whose `weights` sum to at least `target`.

    Ties go to the lower index. The lowest score that is kept is found by bisection, one bit at a
    time, which on a CPU is many times faster than a sort.
    """
    scores, weights = lax.stop_gradient((scores, weights))
    num_bits = jnp.finfo(scores.dtype).bits
    unsigned = np.dtype(f"uint{num_bits}").type
    sign_bit = unsigned(1 << (num_bits - 1))
    # Map the floats to unsigned integers that sort in the same order. The `where` turns -0 into 0.
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0.0, scores), unsigned)
    sort_keys = jnp.where(bits >= sign_bit, ~bits, bits | sign_bit)

    def total_weight(is_selected: Array) -> Array:
        return jnp.where(is_selected, weights, 0).sum(-1, keepdims=True)

    def try_setting_bit(i: Array, cutoff: Array) -> Array:
        candidate = cutoff | (sign_bit >> i.astype(unsigned))
        return jnp.where(total_weight(sort_keys >= candidate) >= target, candidate, cutoff)

    cutoff = loops.fori_loop(num_bits, try_setting_bit, jnp.zeros_like(sort_keys[..., :1]))
    tied_weights = jnp.where(sort_keys == cutoff, weights, 0)
    weight_ahead = total_weight(sort_keys > cutoff) + jnp.cumsum(tied_weights, -1) - tied_weights
    return (sort_keys > cutoff) | ((sort_keys == cutoff) & (weight_ahead < target))
