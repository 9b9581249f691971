"""The distribution."""

import copy
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape, vmap_over

from . import _beam, _imputation, _sampling
from ._arguments import ARRAYS, as_value, build_events, is_clean, refuse_gaps
from ._arrays import Shape, as_array, as_count, as_shape, broadcast_batch_shapes, is_concrete
from ._batching import Events, keys_for, leading
from ._checks import Report, run_checks
from ._conditionals import unstack
from ._event import Event
from ._misuse import SeriesMask, warn_if_time_is_a_batch_axis
from ._packing import Packed
from ._supports import PaddedSupport
from .heads._base import Head
from .heads._counts import count_bound
from .heads._tempering import Tempered
from .networks._protocol import Network


def _argument(name: str) -> Any:
    def get(self: "AutoregressiveDistribution") -> Any:
        part = self._events.parts.get(name)
        return None if part is None else part.value

    return property(get)


class AutoregressiveDistribution(Distribution):
    """`log p(x) = sum over steps t of log head(network(x)[t]).prob(x[t])`.

    A whole series or image is one event. Leading axes of the array arguments, of a statistical
    network's parameters and of a head's fixed parameters are batch axes. Each argument is an
    attribute.

    Args:
        network: A pure function of one event, `(rows, *step_shape)` in generation order with
            the prefix first. Row `t` of its result may depend on `x[:t]` alone.
        head: A function from one row of outputs to that step's distribution.
        event_shape: The positions' shape, then the head's own event shape.
        order: `(positions,)`. `order[t]` is the flat position generated at step `t`. Values go
            in and come out in stored position.
        prefix: `(..., n, *step_shape)` values before step 0, which are read but not scored.
        covariates: `(..., n + positions, C)`: a row for each prefix value, then one for each flat
            position. Step `t` may read its own row.
        context: `(..., C)`: a vector that every step may read.
        lengths: `(...)` integers: only so many steps count, whatever pads the rest.
        prefix_lengths: `(...)` integers: only so many values of `prefix` exist.
        validate_args: If false, `log_prob` neither refuses NaN nor warns outside the support.
    """

    pytree_data_fields = ("_events",)

    network, head = _argument("network"), _argument("head")
    prefix, covariates, context = map(_argument, ("prefix", "covariates", "context"))
    lengths, prefix_lengths = _argument("lengths"), _argument("prefix_lengths")

    def __init__(
        self,
        network: Network,
        head: Head,
        event_shape: int | Shape,
        *,
        order: Any = None,
        prefix: Any = None,
        covariates: Any = None,
        context: Any = None,
        lengths: Any = None,
        prefix_lengths: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        arrays = dict(zip(ARRAYS, (prefix, covariates, context, lengths, prefix_lengths)))
        parts = Packed.of(network), Packed.of(head)
        self._events = build_events(*parts, event_shape, order, (), **arrays)
        super().__init__(validate_args=validate_args)

    def _with(self, events: Events) -> Self:
        new = copy.copy(self)
        new._events = events
        return new

    @property
    def order(self) -> Any:
        if (order := self._events.layout.order) is not None:
            return np.frombuffer(order, np.int32)
        traced = self._events.parts.get("traced_order")
        return None if traced is None else traced.value

    @property
    def batch_shape(self) -> Shape:
        return self._events.shape

    @property
    def event_shape(self) -> Shape:
        return self._events.layout.event_shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of draws, which is the head's."""
        return self._events.layout.dtype

    @property
    def has_rsample(self) -> bool:
        return self._events.layout.has_rsample

    @property
    def _step_support(self) -> constraints.Constraint:
        support = self._events.layout.support
        return self._events.map(Event.supports) if support is None else support.tree

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        ndim = len(self._events.layout.position_shape)
        if self.lengths is None:
            return constraints.independent(self._step_support, ndim)
        return PaddedSupport(self._step_support, self._events.map(Event.scored), ndim)

    def _value(self, name: str, value: Any) -> tuple[Array, int]:
        value = as_value(name, value, self._events)
        if self._validate_args:
            refuse_gaps(name, value, self._events, self.order)
        return value, self.event_dim

    def log_prob(self, value: Any, intermediates: Any = None) -> Float[Array, "*batch"]:
        """The exact log density of `(..., *event_shape)` values, from one parallel pass."""
        value = self._value("value", value)
        warn_if_time_is_a_batch_axis(self._events, leading(*value))
        log_prob = self._events.map(
            Event.log_prob,
            value,
            is_clean=is_clean(value[0], self._events, self.order),
            count_bound=count_bound(self._events.layout.family, value[0]),
        )
        if self._validate_args and is_concrete(log_prob) and np.isneginf(log_prob).any():
            self._validate_sample(value[0])
        return log_prob

    def step_log_probs(self, x: Any) -> Float[Array, "..."]:
        """The chain rule's terms, `(..., *positions)`, in stored position. Padding scores 0."""
        return self._events.map(Event.step_log_probs, self._value("x", x))

    def conditionals(self, x: Any) -> Distribution:
        """Each step's distribution given the earlier ones, with batch shape `(..., *positions)`."""
        x = self._value("x", x)
        shape = np.broadcast_shapes(self.batch_shape, leading(*x))
        stacked = self._events.map(Event.conditionals, x)
        return unstack(stacked, shape + self._events.layout.position_shape, self._step_support)

    def sample(
        self,
        key: PRNGKeyArray | None,
        sample_shape: Shape = (),
        *,
        temperature: Any = 1.0,
        top_k: int | None = None,
        top_p: Any = None,
    ) -> Shaped[Array, "..."]:
        """Ancestral draws, `(*sample_shape, *batch_shape, *event_shape)`, from `tempered(...)`."""
        events = self.tempered(temperature, top_k=top_k, top_p=top_p)._events
        shape = as_shape("sample_shape", sample_shape) + events.shape
        return events.map(_sampling.sample, keys_for(key, shape))

    def tempered(
        self, temperature: Any = 1.0, *, top_k: int | None = None, top_p: Any = None
    ) -> Self:
        """The distribution that these settings sample from, with its own exact `log_prob`.

        Each step's conditional is raised to `1 / temperature` (0 is greedy), cut to its `top_k`
        likeliest values, then to the fewest whose mass reaches `top_p`, and renormalised.
        """
        is_one = is_concrete(temperature) and np.ndim(temperature) == 0 and temperature == 1
        if is_one and top_k is None and top_p is None:
            return self
        head = self._events.aligned()["head"]
        tempered = Tempered(head.value, temperature, top_k, top_p)
        return self._rebuild(head=Packed.of(tempered, head.ranks))

    def forecast(self, x: Any, horizon: int, *, covariates: Any = None) -> Self:
        """The distribution of the `horizon` steps after `x`, from each series' own end.

        `x` is `(..., *event_shape)`, and `covariates` holds the new rows, `(..., horizon, C)`.
        """
        horizon, layout = as_count("horizon", horizon, minimum=0), self._events.layout
        order = self.order
        if order is not None and not (is_concrete(order) and (np.diff(order) == 1).all()):
            raise NotImplementedError("`forecast` needs the default `order`, which has a future.")
        if layout.uses_position:
            raise NotImplementedError(
                "`forecast` cannot extend a head that reads `position=`. Use `covariates=`."
            )
        x = self._value("x", x)
        covariates = None if covariates is None else as_array("covariates", covariates)
        expected = None if self.covariates is None else (horizon, self.covariates.shape[-1])
        if expected != (None if covariates is None else covariates.shape[-2:]):
            wanted = f"end in shape {expected}" if expected else "be None"
            raise ValueError(
                f"The forecast's `covariates` must {wanted}, to match the distribution's, but "
                f"got {getattr(covariates, 'shape', None)}."
            )
        shapes = {"the distribution": self.batch_shape, "x": leading(*x)}
        broadcast_batch_shapes(shapes | {"covariates": leading(covariates, 2)})
        arguments = self._events.map(Event.continued, x, (covariates, 2))
        shape = (horizon, *layout.step_shape)
        return self._rebuild(event_shape=shape, order=None, lengths=None, **arguments)

    def replace(self, **arguments: Any) -> Self:
        """A copy with other constructor arguments: how a fitted model moves to a new series."""
        known = ("network", "head", "event_shape", "order", *ARRAYS, "validate_args")
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(f"`replace` takes the arguments {known}, but got {unknown}.")
        validate = arguments.pop("validate_args", None)
        parts = {name: Packed.of(arguments[name]) for name in known[:2] if name in arguments}
        new = self._rebuild(**arguments | parts)
        if validate is not None:
            new._validate_args = validate
        return new

    def _rebuild(self, **changes: Any) -> Self:
        parts = self._events.aligned()
        current: dict[str, Any] = {
            name: parts[name].value if name in parts else None for name in ARRAYS
        }
        current |= {"network": parts["network"], "head": parts["head"], "order": self.order}
        expanded = np.broadcast_shapes(self._events.expanded, np.shape(parts["marker"].value))
        current |= {"event_shape": self.event_shape, "expanded": expanded}
        return self._with(build_events(**current | changes))

    def impute(
        self,
        key: PRNGKeyArray,
        x: Any,
        observed: Any,
        num_draws: int,
        *,
        num_particles: int | None = None,
    ) -> _imputation.Imputation:
        """Draws of `x`, `(..., *event_shape)`, given its `observed` positions, `(..., *positions)`.

        They are exact if the observed values come first in the order. Otherwise they come from
        sequential Monte Carlo, by default with `max(num_draws, 1024)` particles, and a warning
        says if those collapse.
        """
        return _imputation.impute(self._events, key, x, observed, num_draws, num_particles)

    def beam_search(self, width: int) -> tuple[Shaped[Array, "..."], Float[Array, "..."]]:
        """The likeliest events found, `(width, ..., *event_shape)`, and their `log_prob`.

        The best comes first. The head must be finite. `width` is cut to `classes ** steps`, and
        if fewer events than that are possible, the spare rows score -inf.
        """
        return _beam.beam_search(self._events, self._step_support, width)

    def check(self, key: PRNGKeyArray) -> Report:
        """Tests causality, normalization, the chain rule, the sampler and the cache."""
        return run_checks(key, self._events, self._with)

    def expand(self, batch_shape: Any) -> Self:
        """The same class, with independent copies along new batch axes."""
        old, new = self.batch_shape, as_shape("batch_shape", batch_shape)
        if len(new) < len(old) or any(
            a != b and 1 not in (a, b) for a, b in zip(old[::-1], new[::-1])
        ):
            raise ValueError(f"Cannot broadcast distribution of shape {old} to shape {new}.")
        return (
            self if new == old else self._with(self._events.expand(np.broadcast_shapes(old, new)))
        )

    def mask(self, mask: Any) -> Distribution:
        """Masks whole series, never steps: see `lengths` and `ardist.observe` for those."""
        if isinstance(mask, bool):
            return super().mask(mask)
        return SeriesMask(self, as_array("mask", mask))


def require_distribution(name: str, d: Any) -> None:
    if not isinstance(d, AutoregressiveDistribution):
        raise TypeError(f"`{name}` must be an AutoregressiveDistribution, but got {d!r:.80}.")


@promote_batch_shape.register
def _keep_batch_shape(d: AutoregressiveDistribution) -> AutoregressiveDistribution:
    return d


@vmap_over.register
def _axes_by_argument(d: AutoregressiveDistribution, **axes: Any) -> AutoregressiveDistribution:
    if unknown := sorted(axes.keys() - {"network", "head", *ARRAYS}):
        raise TypeError(f"`vmap_over` maps the network, the head and {ARRAYS}, but got {unknown}.")
    parts: dict[str, Any] = {name: axes.get(name) for name in d._events.parts}
    return d._with(Events(parts, d._events.layout, d._events.expanded))
