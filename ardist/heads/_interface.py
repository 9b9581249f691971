"""The interface of a head: everything that it may offer the distribution, or require of it."""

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
# Two functions that split a draw. The first, `(key, shape)`, draws the noise of many steps. The
# second, `(distribution, noise)`, turns the noise of one step into its value.
Noise = tuple[Callable[[PRNGKeyArray, Shape], Array], Callable[[Distribution, Array], Array]]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Declares what a head offers and requires.

    A subclass of `AbstractHead` sets it as its `traits`. By default a head offers nothing and
    requires nothing.

    Attributes:
        tempers: Whether the head implements `temper`, so that it can be sampled with a
            `temperature`, `top_k`, `top_p` or `min_p`.
        reads_position: Whether the head's `distribution` takes `position=`, the flat index at which
            the step is stored in the event. The head may then differ from position to position.
        num_positions: The number of positions that an event must have, or None for any number.
        is_loc_scale: Whether the head's first two outputs are a loc and a log scale, as
            `networks.Scaled` requires.

    Examples:
        >>> from ardist import heads
        >>> heads.Traits(tempers=True)
        Traits(tempers=True, reads_position=False, num_positions=None, is_loc_scale=False)
        >>> heads.Gaussian().traits.is_loc_scale, heads.Poisson().traits.is_loc_scale
        (True, False)
    """

    tempers: bool = False
    reads_position: bool = False
    num_positions: int | None = None
    is_loc_scale: bool = False


class Tempering(NamedTuple):
    """The settings that a head's `temper` receives. A setting that is None is not applied.

    Attributes:
        temperature: The density is raised to the power `1 / temperature`. It may be traced.
        top_k: How many of the likeliest values to keep.
        top_p: The mass that the likeliest values, which are kept, must reach.
        greedy: Whether the temperature is known to be 0 at trace time.
        min_p: The least mass of a value that is kept, as a fraction of the likeliest value's mass.
    """

    temperature: Scalar
    top_k: int | None
    top_p: Scalar | None
    greedy: bool
    min_p: Scalar | None = None

    def refuse_truncation(self, head: Head) -> None:
        """Raises an error that names `head` if `top_k`, `top_p` or `min_p` is set."""
        if truncates(self):
            raise NotImplementedError(
                f"{name_of(head)} has no finite set of values to rank, so it cannot do "
                "`top_k`, `top_p` or `min_p`. Use `temperature`, or a head such as `Discretized`."
            )

    def refuse_truncation_of_entries(self) -> None:
        """Raises an error about vector steps if `top_k`, `top_p` or `min_p` is set."""
        if truncates(self):
            raise NotImplementedError(
                "`top_k`, `top_p` and `min_p` rank the values of one number, but each step is a "
                "vector. Use `temperature`."
            )


def truncates(settings: Tempering) -> bool:
    """Returns True if `top_k`, `top_p` or `min_p` is set."""
    return any(cut is not None for cut in (settings.top_k, settings.top_p, settings.min_p))


class AbstractHead(Parameterized):
    """The base class of heads, which map one step's network outputs to that step's distribution.

    A head is an Equinox module, so its annotated names are its fields and the arguments of its
    constructor. A subclass needs only `num_params` and `distribution`. The rest is optional:

    | define | to |
    |-|-|
    | `arg_constraints` | declare the parameters that have bounds or batch axes |
    | `starting_values`, `inner_moments`, `dependent_bounds` | help `fit` |
    | `traits` | declare what the head offers and requires |
    | `temper`, `check_temperature` | allow `temperature`, `top_k`, `top_p` and `min_p` |
    | `noise`, `total_log_prob` | make `sample` and `log_prob` faster |
    | `residual`, `marginal_log_prob` | compute those for a family that ardist does not know |

    `arg_constraints` maps the name of a field to a NumPyro constraint. The constructor refuses a
    value outside the constraint, and `fit` stays within it. Any axes before the constraint's
    `event_dim` are batch axes. ardist maps over them, so the methods always see one series.

    If you subclass a built-in head and return another family of distributions, override `temper`
    too.

    Examples:
        A Laplace distribution whose loc comes from the network:

        >>> from ardist import heads, networks
        >>> class Laplace(heads.AbstractHead):
        ...     scale: jax.Array
        ...     arg_constraints = {"scale": dist.constraints.positive}
        ...     num_params = 1
        ...     traits = heads.Traits(tempers=True)
        ...
        ...     def distribution(self, outputs):
        ...         return dist.Laplace(outputs[..., 0], self.scale)
        ...
        ...     def temper(self, distribution, settings):
        ...         settings.refuse_truncation(self)
        ...         return dist.Laplace(distribution.loc, distribution.scale * settings.temperature)

        With a scale of 1/2, each log density is `-2 * |x - loc|`. Here the locs are 0, 1 and 1.5.

        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.5]), Laplace(jnp.array(0.5)), 3)
        >>> print(d.step_log_probs([2.0, 3.0, 1.0]).round(2))
        [-4. -4. -1.]
    """

    @property
    def traits(self) -> Traits:
        """The `Traits` that declare what the head offers and requires.

        A subclass may set this as a class attribute.
        """
        return Traits()

    @property
    @abc.abstractmethod
    def num_params(self) -> int | None:
        """The number of outputs that the network must give for each step.

        A network that gives another number is refused. If this is None, `distribution` receives the
        outputs unchecked, in whatever pytree the network gives them. A subclass may set this as a
        class attribute.
        """

    @abc.abstractmethod
    def distribution(self, outputs: PyTree, *args: Any, **position: Any) -> Distribution:
        """Builds the distribution of one step from the network's outputs for that step.

        Args:
            outputs: Unconstrained floats of shape `(..., num_params)`.
            *args: ardist passes none. A subclass leaves this out of its signature.
            **position: The keyword arguments that a subclass may add to its signature.
                `position` is the flat index at which the step is stored, and needs
                `Traits(reads_position=True)`. `covariates` is the step's row of covariates, and
                is passed whenever the signature names it.

        Returns:
            A NumPyro distribution, whose event shape is the shape of a step. For independent
            entries of a vector step, end with `.to_event(1)`.
        """

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        """Applies a temperature, and any truncation, to one step's distribution.

        A head that implements this declares `Traits(tempers=True)`. It should raise an error for
        any setting that it cannot honour. `settings.refuse_truncation(self)` does so for `top_k`,
        `top_p` and `min_p`.

        Args:
            distribution: What the `distribution` method returned. If the model is tempered twice,
                this is the result of the first call of `temper`.
            settings: A named tuple with the fields `temperature`, `top_k`, `top_p`, `min_p` and
                `greedy`. The temperature may be traced, and `greedy` is True if it is known to be
                0. A truncation that the user did not ask for is None.

        Returns:
            The distribution whose density is proportional to `p ** (1 / temperature)`, truncated
            by `top_k`, then `top_p`, then `min_p`.
        """
        raise NotImplementedError(
            f"The head {name_of(self)} has no `temper` method. Add it, or take it out of "
            f"{self.traits}."
        )

    def check_temperature(self, temperature: Scalar) -> None:
        """Raises an error if `temper` cannot reach `temperature`. By default it accepts any.

        This is called when the model is tempered. Unlike in `temper`, the temperature and the
        head's parameters are then concrete, unless the user's own code is being traced.

        Args:
            temperature: The temperature that the user asked for.
        """

    def noise(self, distribution: Distribution) -> Noise | None:
        """Offers a faster way to sample, in which the noise of all steps is drawn at once.

        One large draw costs far less than a draw at each step of the sampling loop. The result
        must also suit the distributions that `temper` returns.

        Args:
            distribution: One step's distribution, which shows the family. Its numbers are traced.

        Returns:
            None to use the distribution's `sample`, which is the default, or two functions. The
            first, such as `jax.random.normal`, takes `(key, shape)` and draws one number for each
            entry of every step. The second takes `(distribution, noise)` for one step and returns
            the step's value.
        """
        return None

    def residual(
        self, distribution: Distribution, value: Array, uniform: Array
    ) -> Float[Array, "*step"]:
        """Computes one step's quantile residual, which is standard normal under the model.

        The default uses both tails of a family that ardist knows, and otherwise the distribution's
        `cdf`.

        Args:
            distribution: The step's distribution.
            value: The step's value.
            uniform: Uniform noise between 0 and 1, which randomises the residual of a discrete
                value.

        Returns:
            The standard normal quantile at `distribution.cdf(value)`, in the shape of a step.
        """
        return residual(entries_of(distribution), value, uniform)

    def marginal_log_prob(
        self, distribution: Distribution, value: Array, observed: Bool[Array, "*step"]
    ) -> Float[Array, ""]:
        """Scores a vector step of which only some entries are observed.

        This is used with networks that take gaps. The default handles the multivariate normal, the
        multivariate t, and independent entries.

        Args:
            distribution: The step's distribution.
            value: The step's value. Its missing entries hold placeholders within the support.
            observed: True for each entry that is observed.

        Returns:
            The log density of the observed entries, with the others integrated out.
        """
        return marginal_log_prob(distribution, value, observed)

    def total_log_prob(
        self, outputs: PyTree, values: Shaped[Array, "steps *step"], counted: Bool[Array, " steps"]
    ) -> Float[Array, ""] | None:
        """Offers a faster way to sum the log densities of an event's steps.

        This pays when the steps share a scale, whose log is then computed only once.

        Args:
            outputs: The network's outputs, with a row for each step.
            values: The value of each step.
            counted: True for each step that belongs in the sum. The others hold finite numbers.

        Returns:
            The sum of the counted steps' log densities. Or None, which is the default, to let
            ardist score each step and sum the results.
        """
        return None

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        """Checks the number of one step's outputs, and passes them to `distribution`.

        Args:
            outputs: An array, or a tuple or list of arrays, which are concatenated along the last
                axis.
            position: The flat index at which the step is stored, for a head that reads it.

        Returns:
            The step's distribution.
        """
        if self.num_params is not None:
            outputs = self._as_vector(outputs)
        if self.traits.reads_position:
            return self.distribution(outputs, position=position)
        return self.distribution(outputs)

    def _as_vector(self, outputs: PyTree) -> Float[Array, "*batch params"]:
        """Concatenates the outputs into one array of floats, and checks their number."""
        if isinstance(outputs, dict):
            raise TypeError(
                f"{name_of(self)} reads its outputs in order, from an array or a tuple, but the "
                f"network gives a dict with the keys {list(outputs)}."
            )
        pieces = outputs if isinstance(outputs, tuple | list) else [outputs]
        vector = jnp.concatenate([jnp.atleast_1d(as_floats(piece)) for piece in pieces], -1)
        if vector.shape[-1] != self.num_params:
            raise ValueError(
                f"{name_of(self)} needs {self.num_params} output(s) per step, but the network "
                f"gives {vector.shape[-1]}. Give the network `head.num_params` outputs, or fix "
                "a parameter in the head, as in `Gaussian(scale=1.0)`."
            )
        # Half-precision networks are common, but densities need more digits than they have.
        return vector.astype(jnp.promote_types(vector.dtype, jnp.float32))


class Greedy(Distribution):
    """A continuous distribution at temperature 0: a point mass, which has no density.

    Args:
        value: The point.
        like: The distribution before tempering, whose shapes and support are kept.
    """

    pytree_data_fields = ("value", "_support")

    def __init__(self, value: Array, like: Distribution) -> None:
        self.value = value
        self._support = like.support
        super().__init__(like.batch_shape, like.event_shape)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return jnp.broadcast_to(self.value, self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        raise ValueError(
            "At temperature 0 a continuous head is a single point and has no density. "
            "Score the draws with a temperature above 0."
        )


def squeeze_single_output(outputs: PyTree) -> PyTree:
    """Returns one step's outputs as a head receives them: a single output becomes a scalar."""
    return outputs[0] if getattr(outputs, "shape", None) == (1,) else outputs


def as_matrix(head: AbstractHead, outputs: PyTree) -> Float[Array, "steps params"]:
    """Returns the outputs of all steps as a matrix, each row as `head.distribution` receives it."""
    return jax.vmap(head._as_vector)(outputs)


def name_of(part: object) -> str:
    """Returns the name by which messages refer to a function, a part or a distribution."""
    return getattr(part, "__name__", type(part).__name__)


def require_family(head: Head, distribution: Distribution, family: type) -> None:
    """Raises an error unless `distribution` is of the `family` for which `temper` was written.

    A subclass may return another family than its parent does. The `temper` that it inherits would
    then silently turn that family into the parent's.
    """
    if not isinstance(distribution, family):
        raise NotImplementedError(
            f"{name_of(head)} gives a {name_of(distribution)}, but inherits the `temper` of a "
            f"{family.__name__}. Give it a `temper` method of its own."
        )
