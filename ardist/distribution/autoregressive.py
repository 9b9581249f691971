"""`AutoregressiveDistribution`, which joins a network, a head and an order into one distribution.

The class reads and checks its inputs, and leaves the mathematics to `_core` and `_sampling`. Its
state is an `Events`, which holds the arguments as bare arrays, and a `Labels`, which holds their
ids, dates and names.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape, vmap_over
from numpyro.distributions.transforms import Transform

from .._checks import Report, run_checks
from .._core.arguments import ARRAYS, rebuild_events
from .._core.batch import Events, Ranked, keys_for
from .._core.conditionals import unstack
from .._core.event import Event
from .._core.failures import refuse_draws_without_noise, refuse_failed_draws, refuse_failed_scores
from .._core.gaps import integrates_gaps, with_gaps_of, with_observed
from .._core.layout import Layout, decode_order
from .._core.time_axis import refuse_time_as_a_batch_axis
from .._core.tokens import StoppingSupport
from .._core.validation import check_digits, check_first_values, check_values
from .._core.values import is_clean, require_whole_events
from .._data.containers import Data, as_array, as_unrounded, refuse_missing
from .._data.frames import axis_labels, is_instance
from .._data.labels import Labels
from .._data.timeseries.record import TimeSeries, unmasked
from .._labelling import construction, future, reading
from .._labelling.dated_components import DatedComponents
from .._sampling import ancestral, beam, imputation
from .._sampling.imputation import Imputation
from .._util.arrays import (
    Mask,
    Shape,
    as_count,
    as_shape,
    batch_shape_of,
    broadcast_batch_shapes,
    is_concrete,
)
from .._util.automata import Automaton
from .._util.compat import has_array_bounds, independent_support, is_eager
from .._util.elementwise import flatten_chain
from .._util.explained import ExplainedDistribution
from .._util.functions import code_token
from .._util.labelled_arrays import LabelledArray
from .._util.packing import same_structure, unpack
from .._util.supports import PaddedSupport
from ..heads._adapter import as_head
from ..heads._constrained import Constrained
from ..heads._interface import Head, name_of
from ..heads._tempering import Tempered
from ..networks._adapter import as_network
from ..networks._interface import Network
from .wrappers import JoinedSeries, SeriesMask

D = TypeVar("D", bound="AutoregressiveDistribution")


def _argument_property(name: str) -> Any:
    """Returns a read-only property that gives back the constructor argument `name`."""

    def get(self: AutoregressiveDistribution) -> PyTree:
        return unpack(getattr(self._events, name))

    return property(get, doc=f"The constructor's argument `{name}`.")


def _no_closed_form(quantity: str, estimator: str) -> NotImplementedError:
    return NotImplementedError(
        f"The {quantity} of a whole series has no closed form. Estimate it with {estimator}, or "
        f"take the {quantity} of each step given its past from `d.conditionals(x)`."
    )


def _describe_part(part: Network | Head) -> str:
    """Returns the name of a network or a head, inside any tempering or constraint of it."""
    if isinstance(part, Tempered | Constrained):
        return f"{type(part).__name__}({_describe_part(part.head)})"
    if isinstance(part, partial):
        return _describe_part(part.func)
    return name_of(part)


class AutoregressiveDistribution(ExplainedDistribution):
    """A NumPyro distribution over whole sequences, defined by each step's conditional.

    The network maps the earlier values to outputs for each step, and the head maps one step's
    outputs to that step's distribution. By the chain rule,

        log p(x) = sum over steps t of head(network(x)[t]).log_prob(x[t])

    A whole series, image or row of a table is one event. Each *step* generates one *position* of
    the event. The batch shape is the broadcast of the `...` axes below, of the leading axes of a
    statistical network's parameters, and of the leading axes of a head's fixed parameters. A neural
    network's weights never have batch axes.

    Arrays may be lists, NumPy or JAX arrays, masked arrays, frames or xarray objects. Bare arrays
    are matched by position. If two inputs both have labels, they are matched by label, and labels
    that disagree raise an error. Every argument except `data` and `validate_args` can be read back
    as an attribute.

    Args:
        network: One of `ardist.networks` or `ardist.filters`, or any pure function of one event.
            It is passed an array of shape `(rows, *step_shape)`: the prefix, and then the steps in
            the order of generation. Row `t` of its result may depend on `x[:t]` alone.
        head: One of `ardist.heads`, or any function from one row of outputs to that step's
            distribution. A filter has a head of its own, which is the default.
        event_shape: The shape of the positions, followed by the head's event shape. Examples are
            `100` for a series, `(28, 28)` for an image, and `(100, 3)` for 100 vector steps.
        data: A `TimeSeries`, which supplies the event shape, the prefix, the covariates, the
            lengths and the labels. Any of these that you also pass overrides the data's.
        order: Integers of shape `(..., positions)`. `order[t]` is the flat position that is
            generated at step `t`. Values are always passed and returned in their stored positions.
        prefix: The values before step 0, of shape `(..., n, *step_shape)`. The network reads
            them, but they are neither scored nor sampled. Lags before the prefix are zero.
        covariates: An array of shape `(..., n + positions, C)`, with a row for each value of the
            prefix and then a row for each flat position. A step may read its own row.
        context: An array of shape `(..., C)`: one vector for each event, which every step may read.
        lengths: Integers of shape `(...)`: the number of steps in each series. The later steps are
            padding, which may hold anything and is not scored. `sample` draws the padding too.
        prefix_lengths: Integers of shape `(...)`: the number of values at the start of `prefix`
            that exist. The rest of `prefix` is padding.
        observed: Booleans of shape `(..., *event_shape)` or `(..., *positions)`, which are false
            at the gaps. The gaps are integrated out. This needs a filter under its own head, or a
            network such as `AnyOrder`, which then generates the observed positions first.
        scored: Booleans of shape `(..., *positions)`, which are true at the steps that add a term
            to `log_prob`. The other steps, such as forced trials or prompts, are still read by
            later steps and drawn by `sample`. A filter also takes them as evidence on its hidden
            states and its gaps. With `data=`, this may be a `TimeSeries`, which is matched by id
            and time.
        transform: An elementwise NumPyro `Transform` from the model's scale to the data's, such as
            `ExpTransform()` for a model of logs. The network and the head work on the model's
            scale. All values that you pass or receive are on the data's scale, and each term
            includes its Jacobian. The parameters broadcast against `(..., *event_shape)`, and
            `fit` does not train them. With a `prefix` or `forecast`, they must be the same at every
            position. A discrete head takes no transform.
        stop_token: A value, or a list of values, that ends a sequence. The head must have finitely
            many values. Every step after a stop token repeats it with probability 1, so padding a
            sequence with its stop token leaves the score unchanged. A stop token in the prefix
            ends nothing, since the prefix is a prompt. The forecast of a sequence that has stopped
            stays stopped.
        validate_args: If false, bad values and failed results give -inf or NaN, as they do under
            `jit`, with no error or warning.

    Examples:
        An AR(1) with standard normal errors. The errors here are 1, 0 and 0, so the log density is
        `-0.5 - 1.5 * log(2 * pi)`.

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
        >>> d
        AutoregressiveDistribution(network=AR, head=Gaussian, batch_shape=(), event_shape=(3,))
        >>> round(float(d.log_prob([1.0, 0.5, 0.25])), 3)
        -3.257
    """

    pytree_data_fields: tuple[str, ...] = ("_events",)
    pytree_aux_fields = ("_labels",)

    network = _argument_property("network")
    head = _argument_property("head")
    prefix = _argument_property("prefix")
    covariates = _argument_property("covariates")
    context = _argument_property("context")
    lengths = _argument_property("lengths")
    prefix_lengths = _argument_property("prefix_lengths")
    observed = _argument_property("observed")
    scored = _argument_property("scored")
    transform = _argument_property("transform")

    def __init__(
        self,
        network: Network,
        head: Head | None = None,
        event_shape: int | Shape | None = None,
        *,
        data: TimeSeries | None = None,
        order: Data | None = None,
        prefix: Data | None = None,
        covariates: Data | None = None,
        context: Data | None = None,
        lengths: Data | None = None,
        prefix_lengths: Data | None = None,
        observed: Data | None = None,
        scored: Data | None = None,
        transform: Transform | None = None,
        stop_token: int | Sequence[int] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if head is None:
            head = getattr(network, "head", None)
        if head is None:
            raise TypeError(
                f"`head` is needed, since {name_of(network)} has none of its own. Pass one such as "
                "`ardist.heads.Gaussian()`."
            )
        if event_shape is None and data is None:
            raise TypeError("Pass `event_shape`, such as the number of steps, or else `data=`.")
        optional_arguments = {
            "prefix": prefix,
            "covariates": covariates,
            "context": context,
            "lengths": lengths,
            "prefix_lengths": prefix_lengths,
            "observed": observed,
            "scored": scored,
            "event_shape": event_shape,
            "data": data,
            "order": order,
            "transform": transform,
            "stop_token": stop_token,
        }
        arguments = {name: value for name, value in optional_arguments.items() if value is not None}
        parts = {"network": network, "head": head}
        token = code_token(network, head, transform)
        self._events, self._labels = construction.build(None, Labels(), parts | arguments, token)
        if validate_args is None:
            # NumPyro keeps the default on the class, and an instance that relies on it loses it
            # when it passes through `jit`. So the default is stored on the instance.
            validate_args = self._validate_args
        super().__init__(validate_args=validate_args)
        if data is not None:
            self._check_digits("data", data, data.values)

    def __repr__(self) -> str:
        fields = {
            "network": _describe_part(self.network),
            "head": _describe_part(self.head),
            "batch_shape": str(self.batch_shape),
            "event_shape": str(self.event_shape),
        }
        if self.transform is not None:
            fields["transform"] = " then ".join(map(name_of, flatten_chain(self.transform)))
        listing = ", ".join(f"{name}={text}" for name, text in fields.items())
        return f"{type(self).__name__}({listing})"

    @property
    def _layout(self) -> Layout:
        return self._events.layout

    def _with_events(self, events: Events, labels: Labels | None = None) -> Self:
        """Returns a copy that holds `events`, and `labels` if they are passed."""
        d = copy.copy(self)
        d._events = events
        d._labels = labels or self._labels
        return d

    def _replace(self, **arguments: Any) -> Self:
        """Does what `replace` does, but keeps the code token and so the compiled programs.

        The new arguments must be derived from the current ones, and bring no new user code.
        """
        events, labels = construction.build(
            self._events, self._labels, arguments, self._events.token
        )
        return self._with_events(events, labels)

    def _check_digits(self, name: str, value: Data, unrounded: Array | np.ndarray) -> None:
        """Raises if JAX's precision cannot hold `value`, whose array is `unrounded`."""
        if not self._validate_args:
            return
        layout = self._layout
        if isinstance(value, TimeSeries):
            user_covariates = None if "covariates" in self._labels.from_data else self.covariates
            reading.check_digits_of_series(name, unmasked(value), layout, user_covariates)
        else:
            exists = self._events.exists
            check_digits(name, unrounded, exists, layout, layout.steps, self.covariates)

    def _read_unrounded(
        self, name: str, value: Data, *, with_gaps: bool = False, reorders: bool = False
    ) -> tuple[Self, Array | np.ndarray]:
        """Matches the labels of `value` to the distribution's. All data enter through here.

        Args:
            name: The name of the argument that held `value`, for error messages.
            value: The data, as the user passed them.
            with_gaps: Whether to take each NaN for a gap, if the network can integrate gaps out.
                The missing cells of a table are gaps in any case.
            reorders: Whether the series, or a table's columns, may be put in the distribution's
                order. Pass true only if the caller's result does not show that order.

        Returns:
            A copy of the distribution that has the labels and gaps of `value`, and `value` as an
            array that has not been rounded to JAX's precision.
        """
        events, labels, x = reading.read_value(name, value, self._events, self._labels, reorders)
        d = self._with_events(events, labels)
        d._check_digits(name, value, x)
        is_table = labels.schema is not None
        # `read_value` has marked the gaps of a `TimeSeries`, which knows them even if it is traced.
        if (with_gaps or is_table) and not isinstance(value, TimeSeries):
            d = d._with_events(with_gaps_of(x, events))
        return d, x

    def _read(
        self, name: str, value: Data, *, with_gaps: bool = False, reorders: bool = False
    ) -> tuple[Self, Array]:
        """Does what `_read_unrounded` does, and rounds the array to JAX's precision."""
        d, x = self._read_unrounded(name, value, with_gaps=with_gaps, reorders=reorders)
        return d, as_array(name, x)

    def _check_values(self, name: str, x: Array, is_read: bool = True) -> Ranked:
        """Checks the values `x`, and returns them with their event rank, ready for `Events.map`.

        A NaN that is not a gap raises an error. If `is_read` is true, so does a value outside the
        support. `log_prob` passes false, because it scores such a value as -inf.
        """
        if self._validate_args:
            column_names = self._labels.names.get("columns")
            check_values(name, x, self._events, is_read=is_read, column_names=column_names)
            if self._layout.prefix_size:
                check_first_values(f"`{name}`", x, self._events)
        return x, self.event_dim

    @property
    def order(self) -> Int[Array, "*batch positions"] | None:
        """The flat position that each step generates, or None for the stored order."""
        encoded_order = self._events.order
        return None if encoded_order is None else decode_order(encoded_order.value)

    @property
    def stop_token(self) -> int | tuple[int, ...] | None:
        """The value or values that end a sequence, or None."""
        return self._layout.stop_token

    @property
    def classes(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """The labels of each class column, for a distribution that `ardist.tabular` built.

        A column's labels are in the order of their integer codes, which is also the order of the
        `probs` of its conditional. For any other distribution the dict is empty.

        Examples:
            >>> frame = pd.DataFrame({"plan": ["basic", "gold"] * 10, "spend": np.arange(20) / 3})
            >>> ardist.tabular(jax.random.key(0), frame).classes
            {'plan': ('basic', 'gold')}
        """
        columns = () if self._labels.schema is None else self._labels.schema.columns
        return {column.name: column.classes for column in columns if column.kind == "class"}

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of independent events."""
        return self._events.shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one event: the shape of the positions, followed by `step_shape`."""
        return self._layout.event_shape

    @property
    def step_shape(self) -> Shape:
        """The shape of one step's value, which is the head's event shape.

        It is the end of `event_shape`. The axes before it are those of the positions.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> head = heads.MultivariateGaussian(2, np.eye(2))
            >>> AutoregressiveDistribution(networks.VAR([np.eye(2) / 2]), head, (30, 2)).step_shape
            (2,)
        """
        return self._layout.step_shape

    @property
    def counted(self) -> Mask:
        """Booleans that are true at the positions which add a term to `log_prob`.

        They are false in the padding, at the gaps, and where `scored` is false. They broadcast
        against `(..., *positions)`.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> network, head = networks.AR([0.5]), heads.Gaussian(1.0)
            >>> AutoregressiveDistribution(network, head, 3, lengths=[3, 1]).counted.tolist()
            [[True, True, True], [True, False, False]]
        """
        return self._events.counted

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the draws, which the head decides."""
        return self._layout.dtype

    @property
    def has_rsample(self) -> bool:
        """True if the draws are differentiable in the parameters."""
        return self._layout.has_rsample

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """The support of whole events. Padding and gaps may hold any value."""
        position_ndim = len(self._layout.position_shape)
        step_support = self._events.step_support
        exists = self._events.exists
        if self.lengths is None and self.observed is None and self.scored is None:
            support = independent_support(
                step_support, position_ndim, has_array_bounds(step_support)
            )
        else:
            support = PaddedSupport(step_support, jnp.asarray(exists), position_ndim)
        if self.stop_token is None:
            return support
        stopped_with = unpack(self._events.aligned().stopped_with)
        return StoppingSupport(support, self._layout, exists, stopped_with)

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        """Computes the exact log density of whole events, in one parallel pass of the network.

        A value outside the support gives -inf. A NaN raises an error, or gives -inf under `jit`,
        unless it is padding or a gap. The gaps are those of `observed=`, those of a `TimeSeries`
        under a filter, and the missing cells of a table.

        Args:
            value: Events of shape `(..., *event_shape)`, without the prefix, or a `TimeSeries`.
            intermediates: Ignored. NumPyro passes this argument.

        Returns:
            The log densities. Their shape is the broadcast of `...` and `batch_shape`.

        Examples:
            Three tosses of a fair coin have probability 1/8.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.0]), heads.Bernoulli(), 3)
            >>> round(float(np.exp(d.log_prob([1, 0, 1]))), 3)
            0.125
        """
        # The result of a table is put beside its rows, so those must keep their order.
        is_table = self._labels.schema is not None
        d, x = self._read("value", value, reorders=not is_table)
        return d._log_prob(x)

    def _log_prob(self, x: Array) -> Float[Array, "*batch"]:
        ranked_x = self._check_values("value", x, is_read=False)
        events = self._events
        refuse_time_as_a_batch_axis(events, batch_shape_of(*ranked_x))
        log_prob = events.map(Event.log_prob, ranked_x, is_clean=is_clean(x, events))
        # The result can be concrete under `grad` too. A NaN must not raise there, because NumPyro's
        # search for a starting point tries again after one.
        if self._validate_args and is_eager() and is_concrete(log_prob):
            refuse_failed_scores(log_prob, events)
            if np.isneginf(log_prob).any():
                self._validate_sample(x)
        return log_prob

    def _validate_sample(self, value: Array) -> Array:
        """Says which value is outside the support. NumPyro calls this if NUTS finds no start."""
        try:
            self._check_values("value", value, is_read=True)
        except ValueError as error:
            warnings.warn(f"Out-of-support values: {error}", stacklevel=2)
            return self.support(value)
        return super()._validate_sample(value)

    def step_log_probs(self, x: Data) -> Float[Array, "..."]:
        """Computes each step's log density given the earlier steps. The terms sum to `log_prob`.

        Args:
            x: Events of shape `(..., *event_shape)`, or a `TimeSeries`.

        Returns:
            The terms, of shape `(..., *positions)`, each at the position that its step generates.
            A term is 0 where `counted` is false.

        Examples:
            The errors are 1, 0 and 0, and a standard normal has a log density of -0.92 at 0.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> [round(term, 2) for term in d.step_log_probs([1.0, 0.5, 0.25]).tolist()]
            [-1.42, -0.92, -0.92]
        """
        reading.require_column_order("x", x, self._labels)
        d, x = self._read("x", x)
        terms = d._events.map(Event.step_log_probs, d._check_values("x", x))
        if d._validate_args:
            refuse_failed_scores(terms, d._events)
        return terms

    def conditionals(self, x: Data) -> Distribution:
        """Returns each step's distribution given the earlier values of `x`.

        These are the one-step-ahead predictions. If there are gaps, a filter conditions each step
        on the observed part of its past. `AnyOrder` generates the gaps last, so it conditions each
        gap on all the observed values.

        Args:
            x: Events of shape `(..., *event_shape)`, or a `TimeSeries`.

        Returns:
            A NumPyro distribution on the data's scale, with batch shape `(..., *positions)` and
            event shape `step_shape`.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> d.conditionals([2.0, 4.0, 1.0]).mean.tolist()
            [0.0, 1.0, 2.0]
        """
        reading.require_column_order("x", x, self._labels)
        d, x = self._read("x", x)
        ranked_x = d._check_values("x", x)
        batch_shape = np.broadcast_shapes(d.batch_shape, batch_shape_of(*ranked_x))
        stacked = d._events.map(Event.conditionals, ranked_x)
        return unstack(stacked, batch_shape + d._layout.position_shape, d._events.step_support)

    def residuals(self, key: PRNGKeyArray, x: Data) -> Float[Array, "..."]:
        """Computes quantile residuals, which are independent standard normals under the model.

        The residual of step `t` is `Phi^-1(F_t(x[t]))`, where `F_t` is the CDF of the step's
        conditional and `Phi` is the standard normal CDF. A vector step must have independent
        entries, as it does under `heads.Joint`.

        Args:
            key: A JAX random key. A discrete value has a jump in `F_t`, and the key picks a
                uniform point within the jump.
            x: Events of shape `(..., *event_shape)`, or a `TimeSeries`. A NaN is a gap, if the
                network can integrate gaps out.

        Returns:
            The residuals, of shape `(..., *event_shape)`. They are NaN at the gaps, in the padding,
            at steps that are not scored, and after a stop token.

        Examples:
            Under a normal head, they are the one-step errors divided by the scale.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(2.0), 3)
            >>> residuals = d.residuals(jax.random.key(0), [2.0, 5.0, 0.5])
            >>> [round(residual, 2) for residual in residuals.tolist()]
            [1.0, 2.0, -1.0]
        """
        reading.require_column_order("x", x, self._labels)
        d, x = self._read("x", x, with_gaps=True)
        ranked_x = d._check_values("x", x)
        keys = keys_for(key, np.broadcast_shapes(d.batch_shape, batch_shape_of(*ranked_x)))
        return d._events.map(Event.residuals, ranked_x, keys)

    def sample(
        self,
        key: PRNGKeyArray | None,
        sample_shape: Shape = (),
        *,
        temperature: Data = 1.0,
        top_k: int | None = None,
        top_p: Data | None = None,
        min_p: Data | None = None,
    ) -> Shaped[Array, "..."]:
        """Draws whole events, each step from its conditional given the earlier draws.

        The draws are exact, and differentiable if the head is reparameterised. Every position is
        drawn, including gaps and padding. To keep some values and draw the rest, use `impute`.
        With any of the keyword arguments, the draws follow `self.tempered(...)`.

        Args:
            key: A JAX random key.
            sample_shape: The shape of the independent draws.
            temperature: Raises each conditional to the power `1 / temperature`. 0 is greedy.
            top_k: Keeps only this many of each step's likeliest values.
            top_p: Keeps the fewest of each step's likeliest values whose mass reaches `top_p`.
            min_p: Keeps the values that have at least `min_p` times the likeliest value's mass.

        Returns:
            The draws, of shape `(*sample_shape, *batch_shape, *event_shape)`.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1), 3, prefix=[8])
            >>> d.sample(jax.random.key(0), (100,)).shape
            (100, 3)
            >>> d.sample(jax.random.key(0), temperature=0).tolist()
            [4.0, 2.0, 1.0]
        """
        d = self
        # Draws have no gaps. `observed` matters only if it decides the order of generation.
        if self.observed is not None and not as_network(self.network).traits.reads_positions:
            d = self._with_events(
                dataclasses.replace(self._events.expand(self.batch_shape), observed=None)
            )
        events = d.tempered(temperature, top_k=top_k, top_p=top_p, min_p=min_p)._events
        shape = as_shape("sample_shape", sample_shape) + events.shape
        draws = events.map(ancestral.sample, keys_for(key, shape))
        if self._validate_args:
            refuse_failed_draws(draws, self._events)
            refuse_draws_without_noise(draws, events)
        return draws

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # NumPyro's starting strategies draw under arbitrary parameters and try again after a
        # failure, so their draws must not raise. Only `numpyro.sample` asks for intermediates,
        # which tells the two callers apart.
        d = self if kwargs.get("sample_intermediates") else self.replace(validate_args=False)
        return Distribution.__call__(d, *args, **kwargs)

    def tempered(
        self,
        temperature: Data = 1.0,
        *,
        top_k: int | None = None,
        top_p: Data | None = None,
        min_p: Data | None = None,
    ) -> Self:
        """Returns the distribution in which each step's conditional is tempered or truncated.

        The settings are applied in the order of the arguments, and each conditional is then
        renormalised. The result differs from the joint density raised to a power. `top_k`, `top_p`
        and `min_p` need a scalar head with finitely many values.

        Args:
            temperature: Raises each conditional to the power `1 / temperature`. It may be traced.
                At 0 each step takes its likeliest value, and a continuous head has no density.
            top_k: Keeps exactly this many of the likeliest values. Ties go to the lower value.
            top_p: Keeps the fewest of the likeliest values whose mass reaches `top_p`.
            min_p: Keeps the values that have at least `min_p` times the likeliest value's mass.

        Returns:
            The distribution that `sample` draws from with these settings. Its `log_prob` is exact.

        Examples:
            At temperature 0.5, odds of 3 to 1 become 9 to 1.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.0], np.log(3)), heads.Bernoulli(), 1)
            >>> round(float(np.exp(d.tempered(0.5).log_prob([1]))), 3)
            0.9
        """
        is_one = is_concrete(temperature) and np.ndim(temperature) == 0 and temperature == 1
        if is_one and top_k is None and top_p is None and min_p is None:
            return self
        return self._replace(head=Tempered(self.head, temperature, top_k, top_p, min_p))

    def constrained(self, transitions: Data, accepting: Data | None = None) -> Self:
        """Returns a distribution that draws only sequences which a finite automaton accepts.

        Each step's conditional is cut to the values from which an accepting state can still be
        reached by the last step, and is renormalised. This tends to meet the constraint as late as
        possible. It differs from conditioning the model on acceptance, which `sample_given` does.

        The head must have the scalar values 0, 1 and so on up to a last one. The distribution may
        not have `lengths`, `order` or `observed`. Call `forecast` before `constrained`, and
        `tempered` after it.

        Args:
            transitions: Integers of shape `(states, values)`. `transitions[q, v]` is the state that
                follows state `q` after the value `v`, or -1 if `v` is forbidden there. The
                automaton starts in state 0 at step 0. It reads every step, including each repeated
                stop token, but does not read the prefix.
            accepting: Booleans of shape `(states,)`, which are true for the states in which a
                sequence may end. By default every state accepts.

        Returns:
            The constrained distribution. Its `log_prob` is exact.

        Examples:
            Two tosses of a fair coin, in which a 1 may not follow a 1. The first toss is still
            fair, so the sequence `[1, 0]` has probability 1/2.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> coins = AutoregressiveDistribution(networks.AR([0.0]), heads.Bernoulli(), 2)
            >>> d = coins.constrained([[0, 1], [0, -1]])
            >>> [round(p, 2) for p in np.exp(d.log_prob([[0, 0], [0, 1], [1, 0]])).tolist()]
            [0.25, 0.25, 0.5]
        """
        if self._layout.is_constrained:
            raise ValueError(
                "The distribution is constrained already. To apply two constraints, call "
                "`constrained` once with the product of the two automata."
            )
        return self._replace(head=Constrained(self.head, Automaton(transitions, accepting)))

    def sample_given(
        self,
        key: PRNGKeyArray,
        transitions: Data,
        accepting: Data | None = None,
        num_draws: int = 1000,
        *,
        num_particles: int | None = None,
    ) -> Imputation:
        """Draws sequences from the model, conditioned on a finite automaton accepting them.

        The draws come from sequential Monte Carlo, with `constrained` as the proposal. As in
        `impute`, an error is raised if the particles collapse.

        Args:
            key: A JAX random key.
            transitions: Integers of shape `(states, values)`. `transitions[q, v]` is the state that
                follows state `q` after the value `v`, or -1 if `v` is forbidden there. The
                automaton starts in state 0. See `constrained` for its requirements.
            accepting: Booleans of shape `(states,)`, which are true for the states in which a
                sequence may end. By default every state accepts.
            num_draws: The number of draws to return.
            num_particles: The number of particles. The default is `max(num_draws, 1024)`.

        Returns:
            An `Imputation`, whose `log_marginal` estimates the log probability that the automaton
            accepts a draw from the model.

        Examples:
            In 8 of the 16 outcomes of four fair tosses, no 1 follows a 1.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> coins = AutoregressiveDistribution(networks.AR([0.0]), heads.Bernoulli(), 4)
            >>> result = coins.sample_given(jax.random.key(0), [[0, 1], [0, -1]])
            >>> result.draws.shape, round(float(np.exp(result.log_marginal)), 1)
            ((1000, 4), 0.5)
        """
        events = self.constrained(transitions, accepting)._events
        return imputation.sample_given(events, key, num_draws, num_particles, self._validate_args)

    def forecast(self, x: Data, horizon: int, *, covariates: Data | None = None) -> Self:
        """Returns the joint distribution of the `horizon` steps that follow `x`.

        Each series continues from its own end, so the series may have different `lengths`. The
        distribution must have the default `order`.

        Args:
            x: The past, of shape `(..., *event_shape)`, or a `TimeSeries`. A NaN is a gap, if the
                network can integrate gaps out.
            horizon: The number of future steps.
            covariates: The future rows of the covariates, of shape `(..., horizon, C)`. Labelled
                rows are matched by their dates, ids and names. By default the future rows of a
                `TimeSeries` are used.

        Returns:
            A distribution with event shape `(horizon, *step_shape)`, whose prefix is the old prefix
            followed by `x`. Call `sample` on it for paths, or pass it to `ardist.forecast_table`.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> future = d.forecast([1.0, 3.0, 8.0], horizon=2)
            >>> future.sample(jax.random.key(0), temperature=0).tolist()
            [4.0, 2.0]
        """
        horizon = as_count("horizon", horizon, minimum=0)
        d, x = self._read("x", x, with_gaps=True)
        events = future.prepare_for_forecast(d._events)
        ranked_x = d._check_values("x", x)
        if d._validate_args:
            future.refuse_empty_series(d.lengths, d._labels)
        future_covariates, labels = future.read_future(
            covariates, horizon, d.covariates, d.lengths, d._labels
        )
        if future_covariates is not None:
            future_covariates = as_array("covariates", future_covariates)
        broadcast_batch_shapes(
            {
                "the distribution": d.batch_shape,
                "x": batch_shape_of(*ranked_x),
                "covariates": batch_shape_of(future_covariates, 2),
            }
        )
        arguments = events.map(Event.forecast_arguments, ranked_x, (future_covariates, 2))
        arguments |= {"order": None, "lengths": None, "observed": None, "scored": None}
        arguments["event_shape"] = (horizon, *d.step_shape)
        arguments["covariates_have_gaps"] = events.layout.covariates_have_gaps
        # The values that join the prefix must be read as they were when they were steps, so the
        # network keeps the settings of the old prefix.
        pinned_d = with_prefix_settings(d, events.layout.prefix_size)
        return d._with_events(rebuild_events(pinned_d._events, arguments), labels)

    def smooth(self, x: Data) -> dict[str, Distribution]:
        """Returns a filter's hidden components, given all observed values of the prefix and `x`.

        The network must be one of `ardist.filters`, under its own head.

        Args:
            x: Events of shape `(..., *event_shape)`, or a `TimeSeries`. A NaN is a gap, if the
                filter takes gaps.

        Returns:
            A dict from the name of each component, such as `"level"` or `"regime"`, to its
            distribution on the model's scale. The batch shape is `(..., n + positions)`, where the
            first `n` rows belong to the prefix.

        Examples:
            A random walk is expected to pass halfway between the two neighbours of a gap.

            >>> from ardist import AutoregressiveDistribution, filters
            >>> d = AutoregressiveDistribution(filters.Trend(1.0), event_shape=2, prefix=[1.0])
            >>> [round(mean, 2) for mean in d.smooth([np.nan, 3.0])["level"].mean.tolist()]
            [1.0, 2.0, 3.0]
        """
        is_exact = as_network(self.network).is_exact_under(as_head(self.head))
        if not is_exact or self._layout.is_restricted:
            raise NotImplementedError(
                "`smooth` needs one of `ardist.filters` under its own `head`, but got "
                f"{name_of(self.network)} under {name_of(self.head)}."
            )
        d, x = self._read("x", x, with_gaps=True)
        ranked_x = d._check_values("x", x)
        batch_shape = np.broadcast_shapes(d.batch_shape, batch_shape_of(*ranked_x))
        stacked_components = d._events.map(Event.smooth, ranked_x)
        components = (
            (name, unstack(stacked, batch_shape, stacked.support))
            for name, stacked in stacked_components.items()
        )
        timeline = d._labels.times_of_rows(d._layout.prefix_size) or d._labels.timeline
        return DatedComponents.of(components, timeline)

    def replace(self, **arguments: Any) -> Self:
        """Returns a copy with other constructor arguments, such as a new series for a fitted model.

        If the network or the head is a function of yours, the copy traces it again, as a new
        distribution would. So the copy sees the current values of what the function closes over.

        Args:
            **arguments: Any arguments of `AutoregressiveDistribution`. None removes an optional
                array. `data=` replaces everything that a `TimeSeries` supplies. Named columns are
                matched by name to the columns that they replace, unless `network` is replaced too.

        Returns:
            The new distribution.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> panel = d.replace(event_shape=10, lengths=[10, 7])
            >>> panel.batch_shape, panel.event_shape
            ((2,), (10,))
        """
        if unknown_names := sorted(arguments.keys() - _ARGUMENT_NAMES):
            raise TypeError(
                f"`replace` takes the arguments {_ARGUMENT_NAMES}, but got {unknown_names}."
            )
        validate_args = arguments.pop("validate_args", None)
        if validate_args is not None and not arguments:
            d = self._with_events(self._events)
        else:
            token = code_token(
                arguments.get("network", self.network),
                arguments.get("head", self.head),
                arguments.get("transform", self.transform),
            )
            d = self._with_events(*construction.build(self._events, self._labels, arguments, token))
        if validate_args is not None:
            d._validate_args = validate_args
        if (data := arguments.get("data")) is not None:
            d._check_digits("data", data, data.values)
        return d

    def impute(
        self,
        key: PRNGKeyArray,
        x: Data,
        observed: Data | None = None,
        num_draws: int = 1000,
        *,
        num_particles: int | None = None,
    ) -> Imputation:
        """Draws the missing values of `x`, given the observed values before and after them.

        The method depends on the model and on where the gaps are:

        | case | draws |
        |-|-|
        | a filter under its own head, or `AnyOrder` | exact |
        | the observed steps all come first in the order | exact |
        | any other | by sequential Monte Carlo, which proposes each gap from the model |

        Many gaps, or a surprising value after a gap, make the particles collapse. An error is
        raised if they are worth fewer than 32 independent draws (or an eighth of `num_particles`,
        if that is less), or fewer than 1% of `num_draws`. Raise `num_particles` then: 100,000 are
        cheap for a statistical model.

        A vector step that is partly observed is conditioned on its observed entries, which gives a
        conditional forecast. The head must then give a multivariate normal, a multivariate t or
        independent entries.

        Args:
            key: A JAX random key.
            x: Events of shape `(..., *event_shape)`, a `TimeSeries`, or the frame of a table.
            observed: Booleans of shape `(..., *event_shape)` or `(..., *positions)`, which are
                false at the gaps. By default each NaN or missing cell of `x` is a gap.
            num_draws: The number of draws to return.
            num_particles: The number of particles, if sequential Monte Carlo is needed. The default
                is `max(num_draws, 1024)`.

        Returns:
            An `Imputation`, whose `draws` have shape `(num_draws, ..., *event_shape)`. For a table
            they are a NumPy array that holds the observed cells unrounded, ready for `to_frame`.

        Examples:
            A random walk is expected to pass halfway between the two neighbours of a gap.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(1.0), 3)
            >>> result = d.impute(jax.random.key(0), [1.0, np.nan, 3.0], num_draws=200)
            >>> result.draws.shape, result.draws.mean(0).round().tolist()
            ((200, 3), [1.0, 2.0, 3.0])
        """
        row_index = x.index if is_instance(x, "pandas", "DataFrame") else None  # type: ignore[union-attr]
        reading.require_column_order("x", x, self._labels)
        d, unrounded = self._read_unrounded("x", x)
        x = as_array("x", unrounded)
        if observed is None:
            observed = ~(np.isnan(np.asarray(x)) if is_concrete(x) else jnp.isnan(x))
        observed = reading.read_flags("observed", observed, d._events, d._labels)
        if integrates_gaps(d._events):
            d_with_gaps = d._with_events(with_observed(observed, d._events))
            d_with_gaps._check_values("x", x)
            result = imputation.impute_exactly(d_with_gaps._events, key, x, num_draws)
        else:
            result = imputation.impute(
                d._events, key, x, observed, num_draws, num_particles, d._validate_args
            )
        if d._validate_args:
            refuse_failed_draws(result.draws, d._events)
        if d._labels.schema is None or isinstance(unrounded, jax.Array) or not is_concrete(result):
            return result
        # A table gets its observed cells back with all their digits, and its rows keep their index.
        is_observed = np.asarray(observed) & np.asarray(d._events.exists)
        cells = np.where(is_observed, unrounded, result.draws)
        draws = LabelledArray.of(cells, (None, row_index, None))
        return result._replace(draws=draws if row_index is not None else np.asarray(draws))  # type: ignore[arg-type]

    def to_frame(self, x: Data) -> Any:
        """Converts values to a frame like the one from which `ardist.tabular` built this model.

        Args:
            x: Values of shape `(..., columns)`, such as the result of `sample` or the `draws` of
                `impute`. All the leading axes are flattened into rows.

        Returns:
            A frame of the same library and with the same columns, with labels in place of class
            codes. If `x` is the whole `draws` of `impute` on a pandas frame, the index of that
            frame is repeated once for each draw.

        Examples:
            >>> frame = pd.DataFrame({"plan": ["basic", "gold"] * 10, "spend": np.arange(20) / 3})
            >>> d = ardist.tabular(jax.random.key(0), frame)
            >>> d.to_frame([[1, 2.5], [0, 0.5]])
                plan  spend
            0   gold    2.5
            1  basic    0.5
        """
        if (schema := self._labels.schema) is None:
            raise TypeError("`to_frame` needs a distribution that `ardist.tabular` built.")
        values = as_unrounded("x", x)
        require_whole_events("x", values, self._events)
        frame = schema.decode(np.asarray(values).reshape(-1, len(schema.columns)))
        labels_by_axis = axis_labels(x)
        row_index = labels_by_axis[-2] if len(labels_by_axis) > 1 else None
        if row_index is None or schema.library != "pandas" or not len(row_index):
            return frame
        return frame.set_axis(row_index[np.arange(len(frame)) % len(row_index)])

    def beam_search(self, width: int) -> tuple[Shaped[Array, "..."], Float[Array, "..."]]:
        """Searches for the likeliest events, keeping the `width` best sequences at each step.

        The head must have finitely many scalar values.

        Args:
            width: The number of sequences to keep. It is cut to the number of sequences that
                exist, `classes ** steps`. The beam and its caches may hold at most 2^28 numbers.

        Returns:
            The events, of shape `(width, *batch_shape, *event_shape)` with the likeliest first, and
            their `log_prob`, of shape `(width, *batch_shape)`. If fewer than `width` events are
            possible, the spare rows score -inf.

        Examples:
            Each toss is 1 with probability 3/4, so three 1s have probability 27/64.

            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.0], np.log(3)), heads.Bernoulli(), 3)
            >>> values, log_probs = d.beam_search(2)
            >>> values[0].tolist(), round(float(np.exp(log_probs[0])), 3)
            ([1, 1, 1], 0.422)
        """
        return beam.beam_search(self._events, self._events.step_support, width)

    def check(self, key: PRNGKeyArray) -> Report:
        """Tests that the model is a distribution, and that its sampler follows its density.

        Run this on any network or head that you write. It needs concrete parameters, so call it
        outside `jit` and outside a NumPyro model.

        | check | what it tests |
        |-|-|
        | `causality` | Row `t` of the network's outputs ignores `x[t:]`. |
        | `normalization` | The mass is 1, and any `transform` has the right inverse and Jacobian. |
        | `chain_rule` | The parallel pass equals one step at a time with the future hidden. |
        | `sampling` | The draws follow `log_prob`. The false-alarm rate is one in a million. |
        | `incremental` | The network's cache equals its full pass. |
        | `orders` | A network that reads positions is causal in a random order too. |

        The `orders` check also reports how far `log_prob` differs between orders. The checks test
        the current weights at sampled points, and are not proofs. They cover up to 8 series of a
        batch, 1,024 steps for causality and 256 steps for the chain rule.

        Args:
            key: A JAX random key, which picks the points to test.

        Returns:
            A `Report`, which maps the name of each check to its `Result` and prints as a table.

        Examples:
            This network predicts each value from the value itself, so it leaks.

            >>> from ardist import AutoregressiveDistribution, heads
            >>> leaky = AutoregressiveDistribution(lambda x: x / 2, heads.Gaussian(1.0), 3)
            >>> leaky.check(jax.random.key(0))["causality"].passed
            False
        """
        return run_checks(key, self._events, self._with_events)

    @property
    def mean(self) -> NoReturn:
        raise _no_closed_form("mean", "`d.sample(key, (n,)).mean(0)`")

    @property
    def variance(self) -> NoReturn:
        raise _no_closed_form("variance", "`d.sample(key, (n,)).var(0)`")

    def entropy(self) -> NoReturn:
        raise _no_closed_form("entropy", "`-d.log_prob(d.sample(key, (n,))).mean(0)`")

    def expand(self, batch_shape: int | Shape) -> Self:
        """Returns independent copies of the distribution along new batch axes.

        Args:
            batch_shape: The new batch shape, which must broadcast with the current one.

        Returns:
            An `AutoregressiveDistribution`, so that all the methods of this class still work.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> d.expand((4,)).shape()
            (4, 3)
        """
        old_shape = self.batch_shape
        new_shape = as_shape("batch_shape", batch_shape)
        size_pairs = zip(old_shape[::-1], new_shape[::-1])
        has_clash = any(a != b and 1 not in (a, b) for a, b in size_pairs)
        if len(new_shape) < len(old_shape) or has_clash:
            raise ValueError(
                f"Cannot broadcast distribution of shape {old_shape} to shape {new_shape}."
            )
        if new_shape == old_shape:
            return self
        return self._with_events(self._events.expand(np.broadcast_shapes(old_shape, new_shape)))

    def mask(self, mask: Data) -> Distribution:
        """Leaves whole series out of the log density.

        A mask acts on the batch axes, and never on steps. To leave steps out, use `lengths=` for
        padding, `scored=` for known values, or `ardist.observe` for gaps.

        Args:
            mask: Booleans that broadcast against `batch_shape`, and are false for the series to
                leave out. Those series may hold any values, including NaN.

        Returns:
            A masked NumPyro distribution, whose `log_prob` is 0 where `mask` is false.

        Examples:
            >>> from ardist import AutoregressiveDistribution, heads, networks
            >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3)
            >>> x = [[1.0, 0.5, 0.25], [np.nan, np.nan, np.nan]]
            >>> [round(score, 2) for score in d.mask([True, False]).log_prob(x).tolist()]
            [-3.26, 0.0]
        """
        if isinstance(mask, bool):
            return super().mask(mask)
        flags = as_array("mask", reading.read_flags("mask", mask, self._events, self._labels))
        refuse_missing("mask", flags)
        return SeriesMask(self, flags)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        """Moves the last batch axes into the event, as for any NumPyro distribution."""
        ndim = super().to_event(reinterpreted_batch_ndims).event_dim - self.event_dim
        return JoinedSeries(self, ndim) if ndim else self


# The constructor's arguments, without `self`.
_ARGUMENT_NAMES = tuple(inspect.signature(AutoregressiveDistribution.__init__).parameters)[1:]


def with_prefix_settings(d: D, prefix_size: int) -> D:
    """Returns `d` with its network's settings fixed as for a prefix of `prefix_size` rows."""
    network = d._events.adapted_network
    pinned_network = network.with_prefix(prefix_size)
    return d if same_structure(pinned_network, network) else d._replace(network=pinned_network)


@promote_batch_shape.register
def _keep_batch_shape(d: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """Leaves `d` unchanged after NumPyro's `scan`, since `batch_shape` finds the stacked axes."""
    return d


@vmap_over.register
def _axes_by_argument(d: AutoregressiveDistribution, **axes: PyTree) -> AutoregressiveDistribution:
    """Returns `in_axes` for `jax.vmap` over `d`, from the axis of each argument to be mapped."""
    if unknown_names := sorted(axes.keys() - {"network", "head", "transform", *ARRAYS}):
        raise TypeError(
            f"`vmap_over` maps the network, the head, the transform and {ARRAYS}, but got "
            f"{unknown_names}."
        )
    field_axes: dict[str, Any] = {name: axes.get(name) for name in (*d._events.arguments, "marker")}
    return d._with_events(dataclasses.replace(d._events, **field_axes))
