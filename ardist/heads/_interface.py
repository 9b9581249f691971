"""What a head is: everything that it may offer the distribution, or require of it."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution

from .._tails.quantiles import residual
from .._util.arrays import Shape, as_floats
from .._util.parameters import Parameterized, Scalar
from .._util.partial_steps import entries_of, marginal_log_prob

Head = Callable[..., Distribution]  # an `AbstractHead`, or anything that `as_head` adapts
Position = Int[Array, ""] | int
# How to draw noise for many steps, as `(key, shape)`, and one value, as `(distribution, noise)`.
Noise = tuple[Callable[[PRNGKeyArray, Shape], Array], Callable[[Distribution, Array], Array]]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a head declares. By default it offers nothing, and requires nothing.

    Attributes:
        tempers: It has `temper`.
        reads_position: Its `distribution` takes `position=`, the step's flat stored position.
        num_positions: It is for events of exactly so many positions. Others are refused.
        is_loc_scale: Its first two outputs are a loc and a log scale.
    """

    tempers: bool = False
    reads_position: bool = False
    num_positions: int | None = None
    is_loc_scale: bool = False


class Tempering(NamedTuple):
    """What a head's `temper` is asked for. `greedy` means a temperature known to be 0."""

    temperature: Scalar
    top_k: int | None
    top_p: Scalar | None
    greedy: bool
    min_p: Scalar | None = None

    def refuse_truncation(self, head: Head) -> None:
        if any(cut is not None for cut in (self.top_k, self.top_p, self.min_p)):
            raise NotImplementedError(
                f"{name_of(head)} has no finite set of values to rank, so it cannot do "
                "`top_k`, `top_p` or `min_p`. Use `temperature`, or a head such as `Discretized`."
            )

    def refuse_truncation_of_entries(self) -> None:
        if any(cut is not None for cut in (self.top_k, self.top_p, self.min_p)):
            raise NotImplementedError(
                "`top_k`, `top_p` and `min_p` rank the values of one number, but each step is a "
                "vector. Use `temperature`."
            )


class AbstractHead(Parameterized):
    """An Equinox module that maps one step's outputs to that step's distribution.

    Only `num_params` and `distribution` are needed. Parameters that have batch axes or bounds are
    declared in `arg_constraints`.
    """

    @property
    def traits(self) -> Traits:
        """What the head offers and requires. A class attribute will do."""
        return Traits()

    @property
    @abc.abstractmethod
    def num_params(self) -> int | None:
        """How many outputs the network must give for each step. None takes them as they come."""

    @abc.abstractmethod
    def distribution(self, outputs: PyTree, *args: Any, **position: Any) -> Distribution:
        """A NumPyro distribution, from `(..., num_params)` floats on the link scale."""

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        """`distribution` under the `temperature`, `top_k`, `top_p` and others of `settings`."""
        raise NotImplementedError(
            f"The head {name_of(self)} has no `temper` method. Add it, or take it out of "
            f"{self.traits}."
        )

    def check_temperature(self, temperature: Scalar) -> None:
        """Raises if `temper` cannot reach `temperature`. Here the numbers may still be concrete."""

    def noise(self, distribution: Distribution) -> Noise | None:
        """A faster way to sample distributions like this one, or None for their own `sample`.

        It is two functions. `(key, shape)` draws one number for each entry of every step at once,
        which costs far less than a draw inside the loop. `(distribution, noise)` turns one step's
        numbers into its value.
        """
        return None

    def residual(
        self, distribution: Distribution, value: Array, uniform: Array
    ) -> Float[Array, "*step"]:
        """A value's quantile residual. By default it needs only the distribution's `cdf`.

        `uniform`, between 0 and 1, randomises the residual of an integer.
        """
        return residual(entries_of(distribution), value, uniform)

    def marginal_log_prob(
        self, distribution: Distribution, value: Array, observed: Bool[Array, "*step"]
    ) -> Float[Array, ""]:
        """The log density of a vector step's `observed` entries, for a network that takes those."""
        return marginal_log_prob(distribution, value, observed)

    def total_log_prob(
        self, outputs: PyTree, values: Shaped[Array, "steps *step"], counted: Bool[Array, " steps"]
    ) -> Float[Array, ""] | None:
        """A faster way to the sum of the `counted` steps' log densities, or None for the plain sum.

        It pays where the steps share a scale. `outputs` are the network's, with a row for each
        step. The steps that do not count hold finite numbers.
        """
        return None

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        if self.num_params is not None:
            outputs = self._as_vector(outputs)
        if self.traits.reads_position:
            return self.distribution(outputs, position=position)
        return self.distribution(outputs)

    def _as_vector(self, outputs: PyTree) -> Float[Array, "*batch params"]:
        if isinstance(outputs, dict):
            raise TypeError(
                f"{name_of(self)} reads its outputs in order, from an array or a tuple, but the "
                f"network gives a dict with the keys {list(outputs)}."
            )
        pieces = outputs if isinstance(outputs, tuple | list) else [outputs]
        outputs = jnp.concatenate([jnp.atleast_1d(as_floats(piece)) for piece in pieces], -1)
        if outputs.shape[-1] != self.num_params:
            raise ValueError(
                f"{name_of(self)} needs {self.num_params} output(s) per step, but the network "
                f"gives {outputs.shape[-1]}. Give the network `head.num_params` outputs, or fix "
                "a parameter in the head, as in `Gaussian(scale=1.0)`."
            )
        # Half-precision networks are common, but densities need more digits than they have.
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))


class Greedy(Distribution):
    """A continuous distribution at temperature 0: a point mass, which has no density."""

    pytree_data_fields = ("value", "_support")

    def __init__(self, value: Array, like: Distribution) -> None:
        self.value, self._support = value, like.support
        super().__init__(like.batch_shape, like.event_shape)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return jnp.broadcast_to(self.value, self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        raise ValueError(
            "At temperature 0 a continuous head is a single point and has no density. "
            "Score the draws with a temperature above 0."
        )


def squeeze_single_output(outputs: PyTree) -> PyTree:
    """One row's outputs as a head is given them: a lone one as a scalar."""
    return outputs[0] if getattr(outputs, "shape", None) == (1,) else outputs


def as_matrix(head: AbstractHead, outputs: PyTree) -> Float[Array, "steps params"]:
    """The outputs of all the steps, each as the head's `distribution` is given them."""
    return jax.vmap(head._as_vector)(outputs)


def name_of(part: object) -> str:
    return getattr(part, "__name__", type(part).__name__)


def require_family(head: Head, distribution: Distribution, family: type) -> None:
    """Keeps an inherited `temper` from turning a subclass's own family into its parent's."""
    if not isinstance(distribution, family):
        raise NotImplementedError(
            f"{name_of(head)} gives a {name_of(distribution)}, but inherits the `temper` of a "
            f"{family.__name__}. Give it a `temper` method of its own."
        )
