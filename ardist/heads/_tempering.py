"""Temperature, top-k and top-p."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree
from numpyro.distributions import Distribution, constraints

from .._arrays import as_count, is_concrete
from .._parameters import Parameterized, as_parameter
from ._base import Head, conditional, name_of


class Tempering(NamedTuple):
    """What a head's `temper` is asked for. `greedy` means a temperature known to be 0."""

    temperature: Any
    top_k: int | None
    top_p: Any
    greedy: bool

    def refuse_truncation(self, head: Any) -> None:
        if self.top_k is not None or self.top_p is not None:
            raise NotImplementedError(
                f"{name_of(head)} has no finite set of values to rank, so it cannot do "
                "`top_k` or `top_p`. Use `temperature`, or a head such as `Discretized`."
            )


class Tempered(Parameterized):
    """The head whose conditionals are those of `head` after `head.temper`."""

    head: Any
    temperature: Any
    top_p: Any
    top_k: int | None = eqx.field(static=True)
    greedy: bool = eqx.field(static=True)

    arg_constraints: ClassVar = {
        "temperature": constraints.nonnegative,
        "top_p": constraints.unit_interval,
    }

    def __init__(self, head: Head, temperature: Any, top_k: int | None, top_p: Any) -> None:
        require_temper(head)
        self.head = head
        self.temperature = as_parameter("temperature", temperature)
        self.top_k = None if top_k is None else as_count("top_k", top_k)
        self.top_p = as_parameter("top_p", top_p)
        if temperature is None or np.ndim(self.temperature) or np.ndim(self.top_p):
            raise ValueError(
                f"`temperature` and `top_p` must be single numbers, but got {temperature} and "
                f"{top_p}. Use `jax.vmap` for several settings."
            )
        if is_concrete(self.temperature) and not 0 <= float(self.temperature) < np.inf:
            raise ValueError(f"`temperature` must be finite and at least 0, but got {temperature}.")
        if top_p is not None and is_concrete(self.top_p) and not 0 < float(self.top_p) <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, but got {top_p}.")
        if hasattr(head, "check_temperature"):
            head.check_temperature(self.temperature)
        self.greedy = is_concrete(self.temperature) and float(self.temperature) == 0

    @property
    def num_params(self) -> int:
        return self.head.num_params

    @property
    def num_positions(self) -> int:
        return self.head.num_positions

    def __call__(self, outputs: PyTree, position: Any = None) -> Distribution:
        settings = Tempering(self.temperature, self.top_k, self.top_p, self.greedy)
        return self.temper(conditional(self.head, outputs, position), settings)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        if isinstance(distribution, Greedy):
            return distribution
        return self.head.temper(distribution, settings)


def require_temper(head: Head) -> None:
    if not hasattr(head, "temper"):
        raise NotImplementedError(
            f"The head {name_of(head)} has no `temper` method, so it cannot do `temperature`, "
            "`top_k` or `top_p`. Use a head from `ardist.heads` that has, or add the method."
        )


class Greedy(Distribution):
    """What is left of a continuous distribution at temperature 0: one point, and no density."""

    pytree_data_fields = ("value", "_support")

    def __init__(self, value: Array, like: Distribution) -> None:
        self.value, self._support = value, like.support
        super().__init__(like.batch_shape, like.event_shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.value, self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        raise ValueError(
            "At temperature 0 a continuous head is a single point and has no density. "
            "Score the draws with a temperature above 0."
        )


def temper_logits(
    scores: Float[Array, "*batch classes"], settings: Tempering, log_sizes: Any = 0.0
) -> Float[Array, "*batch classes"]:
    """Logits after temperature, then top-k, then top-p.

    Class `i` has the log density `scores[i]`, by which it is ranked, over an extent of
    `exp(log_sizes[i])`.
    """
    temperature, classes = settings.temperature, scores.shape[-1]
    possible = scores != -jnp.inf
    gaps = jnp.where(possible, scores - lax.stop_gradient(scores.max(-1, keepdims=True)), 0.0)
    # The processor flushes denormal numbers to zero, so those temperatures are greedy too.
    frozen = jnp.abs(temperature) < jnp.finfo(scores.dtype).tiny
    best = jnp.arange(classes) == scores.argmax(-1, keepdims=True)
    logits = gaps / jnp.where(frozen, 1.0, temperature) + log_sizes
    logits = jnp.where(jnp.where(frozen, best, possible), logits, -jnp.inf)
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
    return jnp.where(valid, logits, jnp.nan)


def _likeliest(scores: Array, weights: Array, needed: Any) -> Bool[Array, "*batch classes"]:
    """The fewest classes, best score first and ties to the lower index, that weigh `needed`.

    It finds the lowest score kept bit by bit: on a CPU that is many times faster than a sort.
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

    lowest = lax.fori_loop(0, width, try_bit, jnp.zeros_like(ranks[..., :1]))
    tied = jnp.where(ranks == lowest, weights, 0)
    ahead = weight_of(ranks > lowest) + jnp.cumsum(tied, -1) - tied
    return (ranks > lowest) | (ranks == lowest) & (ahead < needed)
