"""The distribution."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped
from numpyro.distributions import Distribution, Independent, MaskedDistribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape, vmap_over
from numpyro.distributions.transforms import Transform

from ._checks import Report, run_checks
from ._core.arguments import ARRAYS, rebuild_events
from ._core.batch import Events, Ranked, keys_for
from ._core.conditionals import unstack
from ._core.event import Event
from ._core.failures import refuse_draws_without_noise, refuse_failed_draws, refuse_failed_scores
from ._core.gaps import integrates_gaps, with_gaps_of, with_observed
from ._core.layout import Layout, decode_order
from ._core.time_axis import refuse_time_as_a_batch_axis
from ._core.tokens import StoppingSupport
from ._core.validation import check_digits, check_first_values, check_values
from ._core.values import is_clean, require_whole_events
from ._data.containers import Data, as_array, as_unrounded, refuse_missing
from ._data.frames import axis_labels, is_instance
from ._data.labels import Labels
from ._data.timeseries.record import TimeSeries, unmasked
from ._labelling import construction, future, reading
from ._labelling.dated_components import DatedComponents
from ._sampling import ancestral, beam, imputation
from ._util.arrays import (
    Mask,
    Shape,
    as_count,
    as_shape,
    broadcast_batch_shapes,
    is_concrete,
    leading,
)
from ._util.automata import Automaton
from ._util.compat import has_array_bounds, independent_support, is_eager
from ._util.elementwise import flatten_chain
from ._util.explained import ExplainedDistribution
from ._util.functions import code_token
from ._util.labelled_arrays import LabelledArray
from ._util.packing import same_structure, unpack
from ._util.supports import PaddedSupport
from .heads._adapter import as_head
from .heads._constrained import Constrained
from .heads._interface import Head, name_of
from .heads._tempering import Tempered
from .networks._adapter import as_network
from .networks._interface import Network

D = TypeVar("D", bound="AutoregressiveDistribution")


def _argument(name: str) -> Any:
    def get(self: AutoregressiveDistribution) -> Any:
        return unpack(getattr(self._events, name))

    return property(get)


def _no_closed_form(name: str, estimate: str) -> NotImplementedError:
    return NotImplementedError(
        f"The {name} of a whole series has no closed form. Estimate it with {estimate}, or take "
        "that of each step given its past from `d.conditionals(x)`."
    )


def _describe_part(part: Network | Head) -> str:
    """Returns the name of a network or a head, inside any tempering or constraint of it."""
    if isinstance(part, Tempered | Constrained):
        return f"{type(part).__name__}({_describe_part(part.head)})"
    if isinstance(part, partial):
        return _describe_part(part.func)
    return name_of(part)


class AutoregressiveDistribution(ExplainedDistribution):
    """`log p(x) = sum over steps t of log head(network(x)[t]).prob(x[t])`.

    A whole series or image is one event. Leading axes of the array arguments, of a statistical
    network's parameters and of a head's fixed parameters are batch axes. Each argument but `data`
    is an attribute. Labelled arrays are matched to each other by their labels, or refused.

    Args:
        network: A pure function of one event, `(rows, *step_shape)` in generation order with
            the prefix first. Row `t` of its result may depend on `x[:t]` alone.
        head: A function from one row of outputs to that step's distribution. By default a filter's
            own.
        event_shape: The positions' shape, then the head's own event shape.
        data: A `TimeSeries`, which gives the event shape, the prefix, the covariates, the lengths
            and the labels. Any of those that you pass too takes the place of the data's.
        order: `(..., positions)`. `order[t]` is the flat position generated at step `t`. Values go
            in and come out in stored position.
        prefix: `(..., n, *step_shape)` values before step 0, which are read but not scored.
        covariates: `(..., n + positions, C)`: a row for each prefix value, then one for each flat
            position. Step `t` may read its own row.
        context: `(..., C)`: a vector that every step may read.
        lengths: `(...)` integers: only so many steps count, whatever pads the rest.
        prefix_lengths: `(...)` integers: only so many values of `prefix` exist.
        observed: `(..., *event_shape)` or `(..., *positions)` booleans: only these values exist,
            and the others are integrated out. Only for a filter under its own head, or for a
            network such as `AnyOrder`, which then takes these positions first.
        scored: `(..., *positions)` booleans: only these steps have a term. The others, such as
            forced trials or prompts, are still read by later steps, and `sample` draws them.
            Beside `data=`, it may be a `TimeSeries`, which is matched by id and time.
        transform: An elementwise NumPyro `Transform` from the model's scale to the data's. Its
            parameters broadcast against `(..., *event_shape)`. All values that go in or come out
            are on the data's scale, and each term has its Jacobian.
        stop_token: For a finite head, a value or a list of them. After one, every step repeats it
            with probability 1, so a sequence that is padded with it scores as the shorter one. The
            prefix is a prompt, and stops nothing. The forecast of a stopped sequence stays stopped.
        validate_args: If false, bad values and failed results are treated as they are under `jit`,
            with no error or warning.
    """

    pytree_data_fields: tuple[str, ...] = ("_events",)
    pytree_aux_fields = ("_labels",)

    network, head = _argument("network"), _argument("head")
    prefix, covariates, context = map(_argument, ("prefix", "covariates", "context"))
    lengths, prefix_lengths = _argument("lengths"), _argument("prefix_lengths")
    observed, scored, transform = map(_argument, ("observed", "scored", "transform"))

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
        if head is None and (head := getattr(network, "head", None)) is None:
            raise TypeError(
                f"`head` is needed, since {name_of(network)} has none of its own. Pass one such as "
                "`ardist.heads.Gaussian()`."
            )
        if event_shape is None and data is None:
            raise TypeError("Pass `event_shape`, such as the number of steps, or else `data=`.")
        arrays = prefix, covariates, context, lengths, prefix_lengths, observed, scored
        given = dict(zip(ARRAYS, arrays))
        others = {"event_shape": event_shape, "data": data, "order": order, "transform": transform}
        others["stop_token"] = stop_token
        arguments = {name: x for name, x in (given | others).items() if x is not None}
        parts = {"network": network, "head": head}
        token = code_token(network, head, transform)
        self._events, self._labels = construction.build(None, Labels(), parts | arguments, token)
        # NumPyro's default is the class's, which an instance loses when it passes through `jit`.
        validates = self._validate_args if validate_args is None else validate_args
        super().__init__(validate_args=validates)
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

    def _with(self, events: Events, labels: Labels | None = None) -> Self:
        new = copy.copy(self)
        new._events, new._labels = events, labels or self._labels
        return new

    def _replace(self, **arguments: Any) -> Self:
        """`replace` for arguments that are made from its own. It keeps its compiled programs."""
        events, labels = construction.build(
            self._events, self._labels, arguments, self._events.token
        )
        return self._with(events, labels)

    def _check_digits(self, name: str, value: Data, x: Array | np.ndarray) -> None:
        """`x` is the array of `value`, before any rounding."""
        if not self._validate_args:
            return
        layout = self._layout
        if isinstance(value, TimeSeries):
            own = None if "covariates" in self._labels.from_data else self.covariates
            reading.check_digits_of_series(name, unmasked(value), layout, own)
        else:
            check_digits(name, x, self._events.exists, layout, layout.steps, self.covariates)

    def _read_unrounded(
        self, name: str, value: Data, *, with_gaps: bool = False, reorders: bool = False
    ) -> tuple[Self, Array | np.ndarray]:
        """The door for data: the distribution with their labels, and their array before rounding.

        `with_gaps` takes each NaN for a gap, if the network can integrate gaps out. `reorders` is
        for a result that does not show the order of the series or of a table's columns.
        """
        events, labels, x = reading.read_value(name, value, self._events, self._labels, reorders)
        d = self._with(events, labels)
        d._check_digits(name, value, x)
        # A `TimeSeries` has marked its own gaps, which it knows of even if it is traced.
        with_gaps = (with_gaps or labels.schema is not None) and not isinstance(value, TimeSeries)
        return d._with(with_gaps_of(x, events)) if with_gaps else d, x

    def _read(self, name: str, value: Data, **options: bool) -> tuple[Self, Array]:
        """`_read_unrounded`, with the array in JAX's precision."""
        d, x = self._read_unrounded(name, value, **options)
        return d, as_array(name, x)

    @property
    def order(self) -> Int[Array, "*batch positions"] | None:
        code = self._events.order
        return None if code is None else decode_order(code.value)

    @property
    def stop_token(self) -> int | tuple[int, ...] | None:
        return self._layout.stop_token

    @property
    def classes(self) -> dict[Any, tuple[Any, ...]]:
        """For each class column of a table, its labels in the order of their codes and `probs`."""
        columns = () if self._labels.schema is None else self._labels.schema.columns
        return {column.name: column.classes for column in columns if column.kind == "class"}

    @property
    def batch_shape(self) -> Shape:
        return self._events.shape

    @property
    def event_shape(self) -> Shape:
        return self._layout.event_shape

    @property
    def step_shape(self) -> Shape:
        """The head's own event shape, which ends `event_shape`. Before it are the positions."""
        return self._layout.step_shape

    @property
    def counted(self) -> Mask:
        """Which positions `log_prob` scores. It broadcasts against `(..., *positions)`."""
        return self._events.counted

    @property
    def dtype(self) -> np.dtype:
        """The dtype of draws, which is the head's."""
        return self._layout.dtype

    @property
    def has_rsample(self) -> bool:
        return self._layout.has_rsample

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        ndim = len(self._layout.position_shape)
        step, exists = self._events.step_support, self._events.exists
        if self.lengths is None and self.observed is None and self.scored is None:
            whole = independent_support(step, ndim, has_array_bounds(step))
        else:
            whole = PaddedSupport(step, jnp.asarray(exists), ndim)
        if self.stop_token is None:
            return whole
        stopped_with = unpack(self._events.aligned().stopped_with)
        return StoppingSupport(whole, self._layout, exists, stopped_with)

    def _checked(self, name: str, x: Array, is_read: bool = True) -> Ranked:
        """Refuses a NaN in `x`, and if later steps read it, a value outside the support."""
        if self._validate_args:
            names = self._labels.names.get("columns")
            check_values(name, x, self._events, is_read=is_read, column_names=names)
            if self._layout.prefix_size:
                check_first_values(f"`{name}`", x, self._events)
        return x, self.event_dim

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        """The exact log density of `(..., *event_shape)` values, from one parallel pass."""
        d, x = self._read("value", value, reorders=True)
        return d._log_prob(x)

    def _log_prob(self, x: Array) -> Float[Array, "*batch"]:
        given, events = self._checked("value", x, is_read=False), self._events
        refuse_time_as_a_batch_axis(events, leading(*given))
        log_prob = events.map(Event.log_prob, given, is_clean=is_clean(x, events))
        # Under `grad` a result can be concrete too, and NumPyro's search for a start retries a NaN.
        if self._validate_args and is_eager() and is_concrete(log_prob):
            refuse_failed_scores(log_prob, events)
            if np.isneginf(log_prob).any():
                self._validate_sample(x)
        return log_prob

    def step_log_probs(self, x: Data) -> Float[Array, "..."]:
        """The chain rule's terms, `(..., *positions)`, in stored position; 0 where none counts."""
        d, x = self._read("x", x)
        given = d._checked("x", x)
        terms = d._events.map(Event.step_log_probs, given)
        if d._validate_args:
            refuse_failed_scores(terms, d._events)
        return terms

    def conditionals(self, x: Data) -> Distribution:
        """Each step's distribution given the earlier ones, with batch shape `(..., *positions)`.

        Under `observed=` they are given the observed past. `AnyOrder` takes the gaps last, so
        each gap's is given all the observed values.
        """
        d, x = self._read("x", x)
        shape = np.broadcast_shapes(d.batch_shape, leading(*(given := d._checked("x", x))))
        stacked = d._events.map(Event.conditionals, given)
        return unstack(stacked, shape + d._layout.position_shape, d._events.step_support)

    def residuals(self, key: PRNGKeyArray, x: Data) -> Float[Array, "..."]:
        """Quantile residuals, `(..., *event_shape)`: under the model, independent standard normals.

        They are NaN where no value counts. `key` randomises those of discrete values. A vector
        step must have independent entries, as under `heads.Joint`.
        """
        d, x = self._read("x", x, with_gaps=True)
        given = d._checked("x", x)
        keys = keys_for(key, np.broadcast_shapes(d.batch_shape, leading(*given)))
        return d._events.map(Event.residuals, given, keys)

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
        """Ancestral draws, `(*sample_shape, *batch_shape, *event_shape)`, from `tempered(...)`."""
        whole = self
        if self.observed is not None and not as_network(self.network).traits.reads_positions:
            whole = self._with(
                dataclasses.replace(self._events.expand(self.batch_shape), observed=None)
            )
        events = whole.tempered(temperature, top_k=top_k, top_p=top_p, min_p=min_p)._events
        shape = as_shape("sample_shape", sample_shape) + events.shape
        draws = events.map(ancestral.sample, keys_for(key, shape))
        if self._validate_args:
            refuse_failed_draws(draws, self._events)
            refuse_draws_without_noise(draws, events)
        return draws

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only `numpyro.sample` asks for intermediates. NumPyro's starting strategies do not, and
        # they draw under arbitrary parameters and try again after a failure.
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
        """The distribution that these settings sample from, with its own exact `log_prob`.

        Each step's conditional is raised to `1 / temperature` (0 is greedy), cut to its `top_k`
        likeliest values, then to the fewest whose mass reaches `top_p`, then to those with at least
        `min_p` times the likeliest one's, and renormalised.
        """
        is_one = is_concrete(temperature) and np.ndim(temperature) == 0 and temperature == 1
        if is_one and top_k is None and top_p is None and min_p is None:
            return self
        return self._replace(head=Tempered(self.head, temperature, top_k, top_p, min_p))

    def constrained(self, transitions: Data, accepting: Data | None = None) -> Self:
        """The distribution whose every draw an automaton accepts, with its own exact `log_prob`.

        Each step is cut to the values from which an accepting state can still be reached by the
        last step, and renormalised. That is not this distribution given that the automaton
        accepts: for that, see `sample_given`.

        Args:
            transitions: `(states, values)`: each state's next one after each value, or -1. It
                starts in state 0 at step 0, and reads every step, each repeated stop token too.
            accepting: `(states,)` booleans; by default all true.
        """
        if self._layout.is_constrained:
            raise ValueError("It is constrained already. Pass the product of the two automata.")
        return self._replace(head=Constrained(self.head, Automaton(transitions, accepting)))

    def sample_given(
        self,
        key: PRNGKeyArray,
        transitions: Data,
        accepting: Data | None = None,
        num_draws: int = 1000,
        *,
        num_particles: int | None = None,
    ) -> imputation.Imputation:
        """Draws given that an automaton accepts, and the log probability that it does.

        It is the sequential Monte Carlo of `impute`, with `constrained` as the proposal.
        """
        events = self.constrained(transitions, accepting)._events
        return imputation.sample_given(events, key, num_draws, num_particles, self._validate_args)

    def forecast(self, x: Data, horizon: int, *, covariates: Data | None = None) -> Self:
        """The distribution of the `horizon` steps after `x`, from each series' own end.

        `x` is `(..., *event_shape)`, and `covariates` holds the new rows, `(..., horizon, C)`. A
        `TimeSeries` brings its own. Labelled rows are matched by their dates, ids and names.
        """
        horizon = as_count("horizon", horizon, minimum=0)
        d, x = self._read("x", x, with_gaps=True)
        events, given = future.with_a_future(d._events), d._checked("x", x)
        if d._validate_args:
            future.refuse_empty_series(d.lengths, d._labels)
        rows, labels = future.read_future(covariates, horizon, d.covariates, d.lengths, d._labels)
        rows = None if rows is None else as_array("covariates", rows)
        shapes = {"the distribution": d.batch_shape, "x": leading(*given)}
        broadcast_batch_shapes(shapes | {"covariates": leading(rows, 2)})
        arguments = events.map(Event.continued, given, (rows, 2))
        arguments |= {"order": None, "lengths": None, "observed": None, "scored": None}
        arguments["event_shape"] = (horizon, *d.step_shape)
        arguments["covariates_have_gaps"] = events.layout.covariates_have_gaps
        # The values that join the prefix must be read as they were when they were steps.
        pinned = with_prefix_settings(d, events.layout.prefix_size)
        return d._with(rebuild_events(pinned._events, arguments), labels)

    def smooth(self, x: Data) -> dict[str, Distribution]:
        """A filter's hidden components, each given all that is observed of the prefix and of `x`.

        Each is a distribution on the model's scale, with batch shape `(..., n + positions)`, prefix
        first. A NaN in `x` is a gap, if the filter takes gaps.
        """
        is_exact = as_network(self.network).is_exact_under(as_head(self.head))
        if not is_exact or self._layout.is_restricted:
            raise NotImplementedError(
                "`smooth` needs one of `ardist.filters` under its own `head`, but got "
                f"{name_of(self.network)} under {name_of(self.head)}."
            )
        d, x = self._read("x", x, with_gaps=True)
        shape = np.broadcast_shapes(d.batch_shape, leading(*(given := d._checked("x", x))))
        components = d._events.map(Event.smooth, given)
        pairs = ((name, unstack(own, shape, own.support)) for name, own in components.items())
        timeline = d._labels.times_of_rows(d._layout.prefix_size) or d._labels.timeline
        return DatedComponents.of(pairs, timeline)

    def replace(self, **arguments: Any) -> Self:
        """A copy with other constructor arguments: how a fitted model moves to a new series.

        It reads what any function of yours reads now, as a new distribution does.

        `data=` replaces all that a `TimeSeries` gives. Named columns are matched by name to those
        that they replace, unless the network is new too.
        """
        if unknown := sorted(arguments.keys() - _ARGUMENTS):
            raise TypeError(f"`replace` takes the arguments {_ARGUMENTS}, but got {unknown}.")
        validate = arguments.pop("validate_args", None)
        if validate is not None and not arguments:
            new = self._with(self._events)
        else:
            parts = (arguments.get(k, getattr(self, k)) for k in ("network", "head", "transform"))
            token = code_token(*parts)
            new = self._with(*construction.build(self._events, self._labels, arguments, token))
        if validate is not None:
            new._validate_args = validate
        if (data := arguments.get("data")) is not None:
            new._check_digits("data", data, data.values)
        return new

    def impute(
        self,
        key: PRNGKeyArray,
        x: Data,
        observed: Data | None = None,
        num_draws: int = 1000,
        *,
        num_particles: int | None = None,
    ) -> imputation.Imputation:
        """Draws of `x`, `(..., *event_shape)`, given the positions or entries that are `observed`.

        With None for `observed`, each NaN or missing cell is a gap. A vector step that is partly
        observed is conditioned on those entries, which gives a conditional forecast.

        The draws are exact wherever `observed=` is allowed, and if the observed steps come first in
        the order. Otherwise they come from sequential Monte Carlo, by default with
        `max(num_draws, 1024)` particles. It raises an error if those collapse.

        The draws of a table are a NumPy array, which holds the observed cells as they were given.
        """
        rows = x.index if is_instance(x, "pandas", "DataFrame") else None  # type: ignore[union-attr]
        d, cells = self._read_unrounded("x", x)
        x = as_array("x", cells)
        if observed is None:
            observed = ~(np.isnan(np.asarray(x)) if is_concrete(x) else jnp.isnan(x))
        observed = reading.read_flags("observed", observed, d._events, d._labels)
        if integrates_gaps(d._events):
            given = d._with(with_observed(observed, d._events))
            given._checked("x", x)
            result = imputation.impute_exactly(given._events, key, x, num_draws)
        else:
            result = imputation.impute(
                d._events, key, x, observed, num_draws, num_particles, d._validate_args
            )
        if d._validate_args:
            refuse_failed_draws(result.draws, d._events)
        if d._labels.schema is None or isinstance(cells, jax.Array) or not is_concrete(result):
            return result
        is_observed = np.asarray(observed) & np.asarray(d._events.exists)
        draws = LabelledArray.of(np.where(is_observed, cells, result.draws), (None, rows, None))
        return result._replace(draws=draws if rows is not None else np.asarray(draws))  # type: ignore[arg-type]

    def to_frame(self, x: Data) -> Any:
        """`(..., columns)` values as the rows of a frame like the one that `tabular` was given.

        The whole `draws` of `impute` keep the index of a pandas frame, once for each draw.
        """
        if (schema := self._labels.schema) is None:
            raise TypeError("`to_frame` needs a distribution that `ardist.tabular` built.")
        require_whole_events("x", values := as_unrounded("x", x), self._events)
        frame = schema.decode(np.asarray(values).reshape(-1, len(schema.columns)))
        rows = axes[-2] if len(axes := axis_labels(x)) > 1 else None
        if rows is None or schema.library != "pandas" or not len(rows):
            return frame
        return frame.set_axis(rows[np.arange(len(frame)) % len(rows)])

    def beam_search(self, width: int) -> tuple[Shaped[Array, "..."], Float[Array, "..."]]:
        """The likeliest events found, `(width, ..., *event_shape)`, and their `log_prob`.

        The best comes first. The head must be finite. `width` is cut to `classes ** steps`, and
        if fewer events than that are possible, the spare rows score -inf.
        """
        return beam.beam_search(self._events, self._events.step_support, width)

    def check(self, key: PRNGKeyArray) -> Report:
        """Tests causality, normalization, the chain rule, the sampler and the cache.

        For a network that reads positions, it also reports how far other orders disagree.
        """
        return run_checks(key, self._events, self._with)

    @property
    def mean(self) -> NoReturn:
        raise _no_closed_form("mean", "`d.sample(key, (n,)).mean(0)`")

    @property
    def variance(self) -> NoReturn:
        raise _no_closed_form("variance", "`d.sample(key, (n,)).var(0)`")

    def entropy(self) -> NoReturn:
        raise _no_closed_form("entropy", "`-d.log_prob(d.sample(key, (n,))).mean(0)`")

    def expand(self, batch_shape: int | Shape) -> Self:
        """The same class, with independent copies along new batch axes."""
        old, new = self.batch_shape, as_shape("batch_shape", batch_shape)
        if len(new) < len(old) or any(
            a != b and 1 not in (a, b) for a, b in zip(old[::-1], new[::-1])
        ):
            raise ValueError(f"Cannot broadcast distribution of shape {old} to shape {new}.")
        return (
            self if new == old else self._with(self._events.expand(np.broadcast_shapes(old, new)))
        )

    def mask(self, mask: Data) -> Distribution:
        """Masks whole series, never steps: see `lengths` and `ardist.observe` for those."""
        if isinstance(mask, bool):
            return super().mask(mask)
        flags = as_array("mask", reading.read_flags("mask", mask, self._events, self._labels))
        refuse_missing("mask", flags)
        return SeriesMask(self, flags)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        """Takes batch axes into the event, as for any NumPyro distribution."""
        ndim = super().to_event(reinterpreted_batch_ndims).event_dim - self.event_dim
        return JoinedSeries(self, ndim) if ndim else self


class JoinedSeries(Independent):
    """Like `Independent`, but its support still tells NumPyro that the bounds may be latent."""

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        own = self.base_dist.support
        return independent_support(own, self.reinterpreted_batch_ndims, has_array_bounds(own))

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        ndim = self.reinterpreted_batch_ndims
        return JoinedSeries(
            self.base_dist.mask(as_array("mask", mask)[(..., *[None] * ndim)]), ndim
        )


class SeriesMask(MaskedDistribution):
    """NumPyro's mask, which reads the value before that is rounded or broadcast."""

    def mask(self, mask: Data) -> Distribution:
        if isinstance(mask, bool):
            return super().mask(mask)
        return SeriesMask(self.base_dist, self._mask & self.base_dist.mask(mask)._mask)

    def expand(self, batch_shape: Shape) -> Distribution:
        return SeriesMask(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        d, x = self.base_dist._read("value", value, reorders=True)
        refuse_time_as_a_batch_axis(d._events, leading(x, self.event_dim))
        is_kept = self._mask[(..., *[None] * self.event_dim)]
        log_prob = d._log_prob(jnp.where(is_kept, x, d.support.feasible_like(x)))
        return jnp.where(self._mask, log_prob, 0.0)


_ARGUMENTS = tuple(inspect.signature(AutoregressiveDistribution.__init__).parameters)[1:]


# The other packages reach into a distribution only through the functions below.


def events_of(d: AutoregressiveDistribution) -> Events:
    return d._events


def layout_of(d: AutoregressiveDistribution) -> Layout:
    return d._events.layout


def labels_of(d: AutoregressiveDistribution) -> Labels:
    return d._labels


def from_events(events: Events, labels: Labels) -> AutoregressiveDistribution:
    d = AutoregressiveDistribution.__new__(AutoregressiveDistribution)
    d._events, d._labels = events, labels
    Distribution.__init__(d, validate_args=d._validate_args)
    return d


def with_events(d: D, events: Events, labels: Labels | None = None) -> D:
    """A copy of `d` with other events, and with other labels if any are given."""
    return d._with(events, labels)


def with_arguments(d: D, **arguments: Any) -> D:
    """`d.replace` for arguments that are made from its own. It keeps its compiled programs."""
    return d._replace(**arguments)


def read_data(d: D, name: str, value: Data, **options: bool) -> tuple[D, Array]:
    """Returns `d` with the labels of `value`, and `value` as an array in JAX's precision."""
    return d._read(name, value, **options)


def read_unrounded(d: D, name: str, value: Data, **options: bool) -> tuple[D, Array | np.ndarray]:
    """Returns `d` with the labels of `value`, and `value` as an array with all its digits."""
    return d._read_unrounded(name, value, **options)


def checked_data(d: AutoregressiveDistribution, name: str, x: Array) -> Ranked:
    """Raises if `x` holds a NaN, or a value outside the support."""
    return d._checked(name, x)


def with_prefix_settings(d: D, before: int) -> D:
    """`d`, whose network keeps the settings that a prefix of `before` rows gives it."""
    network = d._events.adapted_network
    pinned = network.with_prefix(before)
    return d if same_structure(pinned, network) else d._replace(network=pinned)


def require_distribution(name: str, d: object) -> None:
    if not isinstance(d, AutoregressiveDistribution):
        raise TypeError(f"`{name}` must be an AutoregressiveDistribution, but got {d!r:.80}.")


@promote_batch_shape.register
def _keep_batch_shape(d: AutoregressiveDistribution) -> AutoregressiveDistribution:
    return d


@vmap_over.register
def _axes_by_argument(d: AutoregressiveDistribution, **axes: Any) -> AutoregressiveDistribution:
    if unknown := sorted(axes.keys() - {"network", "head", "transform", *ARRAYS}):
        raise TypeError(
            f"`vmap_over` maps the network, the head, the transform and {ARRAYS}, but got "
            f"{unknown}."
        )
    given: dict[str, Any] = {name: axes.get(name) for name in (*d._events.arguments, "marker")}
    return d._with(dataclasses.replace(d._events, **given))
