"""The distribution."""

import copy
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped
from numpyro.distributions import Distribution, MaskedDistribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape, vmap_over
from numpyro.distributions.transforms import Transform

from .._algorithms import beam, imputation, sampling
from .._base.arrays import (
    Mask,
    Shape,
    as_count,
    as_shape,
    broadcast_batch_shapes,
    is_concrete,
    leading,
)
from .._base.columns import matched, require_order
from .._base.containers import Data, as_array, refuse_missing
from .._base.packing import Packed
from .._base.supports import PaddedSupport
from .._checks import Report, run_checks
from .._core.arguments import ARRAYS, build_events
from .._core.batching import TABLE, Events, Ranked, keys_for
from .._core.conditionals import unstack
from .._core.event import Event
from .._core.fused import find_fused
from .._core.misuse import warn_if_ends_differ, warn_if_time_is_a_batch_axis
from .._core.series import decode_order
from .._core.transforms import refuse_varying
from .._core.values import as_value, is_clean, refuse_gaps, refuse_invalid
from ..heads._adapter import as_head
from ..heads._interface import Head, name_of
from ..heads._tempering import Tempered
from ..networks._adapter import as_network
from ..networks._interface import Network
from .access import also_observed, with_gaps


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
        transform: An elementwise NumPyro `Transform` from the model's scale to the data's. Its
            parameters broadcast against `(..., *event_shape)`. All values that go in or come out
            are on the data's scale, and each term has its Jacobian.
        validate_args: If false, a value that is NaN or outside the support is treated as it is
            under `jit`, with no error or warning.
    """

    pytree_data_fields = ("_events",)

    network, head = _argument("network"), _argument("head")
    prefix, covariates, context = map(_argument, ("prefix", "covariates", "context"))
    lengths, prefix_lengths = _argument("lengths"), _argument("prefix_lengths")
    observed, transform = _argument("observed"), _argument("transform")

    def __init__(
        self,
        network: Network,
        head: Head,
        event_shape: int | Shape,
        *,
        order: Data | None = None,
        prefix: Data | None = None,
        covariates: Data | None = None,
        context: Data | None = None,
        lengths: Data | None = None,
        prefix_lengths: Data | None = None,
        observed: Data | None = None,
        transform: Transform | None = None,
        validate_args: bool | None = None,
    ) -> None:
        arrays = dict(zip(ARRAYS, (prefix, covariates, context, lengths, prefix_lengths, observed)))
        self._events = build_events(
            Packed.of(network),
            Packed.of(head),
            event_shape,
            order,
            (),
            {},
            False,
            transform,
            **arrays,
        )
        super().__init__(validate_args=validate_args)

    def _with(self, events: Events) -> Self:
        new = copy.copy(self)
        new._events = events
        return new

    @property
    def order(self) -> Int[Array, "*batch positions"] | None:
        code = self._events.parts.get("order")
        return None if code is None else decode_order(code.value)

    @property
    def batch_shape(self) -> Shape:
        return self._events.shape

    @property
    def event_shape(self) -> Shape:
        return self._events.layout.event_shape

    @property
    def step_shape(self) -> Shape:
        """The head's own event shape, which ends `event_shape`. Before it are the positions."""
        return self._events.layout.step_shape

    @property
    def counted(self) -> Mask:
        """Which positions `log_prob` scores. It broadcasts against `(..., *positions)`."""
        return self._events.counted

    @property
    def dtype(self) -> np.dtype:
        """The dtype of draws, which is the head's."""
        return self._events.layout.dtype

    @property
    def has_rsample(self) -> bool:
        return self._events.layout.has_rsample

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        ndim = len(self._events.layout.position_shape)
        if self.lengths is None and self.observed is None:
            return constraints.independent(self._events.step_support, ndim)
        return PaddedSupport(self._events.step_support, jnp.asarray(self._events.exists), ndim)

    def _value(self, name: str, value: Data, is_read: bool = True) -> Ranked:
        """A value that is only scored may be outside the support, where its density is 0."""
        value = as_value(name, value, self._events)
        if self._validate_args:
            refuse_gaps(name, value, self._events)
            if is_read:
                refuse_invalid(name, value, self._events)
        return value, self.event_dim

    def log_prob(self, value: Data, intermediates: None = None) -> Float[Array, "*batch"]:
        """The exact log density of `(..., *event_shape)` values, from one parallel pass."""
        x, rank = self._value("value", value, is_read=False)
        warn_if_time_is_a_batch_axis(self._events, leading(x, rank))
        fused = find_fused(self.network, self.head, x)
        log_prob = self._events.map(
            Event.log_prob, (x, rank), fused=fused, is_clean=is_clean(x, self._events)
        )
        if self._validate_args and is_concrete(log_prob) and np.isneginf(log_prob).any():
            self._validate_sample(x)
        return log_prob

    def step_log_probs(self, x: Data) -> Float[Array, "..."]:
        """The chain rule's terms, `(..., *positions)`, in stored position; 0 where none counts."""
        return self._events.map(Event.step_log_probs, self._value("x", x))

    def conditionals(self, x: Data) -> Distribution:
        """Each step's distribution given the earlier ones, with batch shape `(..., *positions)`.

        Under `observed=` they are given the observed past. `AnyOrder` takes the gaps last, so
        each gap's is given all the observed values.
        """
        given = self._value("x", x)
        shape = np.broadcast_shapes(self.batch_shape, leading(*given))
        stacked = self._events.map(Event.conditionals, given)
        return unstack(
            stacked, shape + self._events.layout.position_shape, self._events.step_support
        )

    def residuals(self, key: PRNGKeyArray, x: Data) -> Float[Array, "..."]:
        """Quantile residuals, `(..., *positions)`: under the model, independent standard normals.

        They are NaN where no value counts. `key` spreads a discrete value over its step of the cdf.
        """
        if self.step_shape:
            raise NotImplementedError(
                f"`residuals` needs scalar steps, but these have shape {self.step_shape}. Use "
                "`conditionals`, or `plots.calibration`."
            )
        seen = with_gaps("x", self, x)
        given = seen._value("x", x)
        keys = keys_for(key, np.broadcast_shapes(seen.batch_shape, leading(*given)))
        return seen._events.map(Event.residuals, given, keys)

    def sample(
        self,
        key: PRNGKeyArray | None,
        sample_shape: Shape = (),
        *,
        temperature: Data = 1.0,
        top_k: int | None = None,
        top_p: Data | None = None,
    ) -> Shaped[Array, "..."]:
        """Ancestral draws, `(*sample_shape, *batch_shape, *event_shape)`, from `tempered(...)`."""
        whole = self
        if self.observed is not None and not as_network(self.network).traits.reads_positions:
            whole = self._with(self._events.expand(self.batch_shape).without("observed"))
        events = whole.tempered(temperature, top_k=top_k, top_p=top_p)._events
        shape = as_shape("sample_shape", sample_shape) + events.shape
        return events.map(sampling.sample, keys_for(key, shape))

    def tempered(
        self, temperature: Data = 1.0, *, top_k: int | None = None, top_p: Data | None = None
    ) -> Self:
        """The distribution that these settings sample from, with its own exact `log_prob`.

        Each step's conditional is raised to `1 / temperature` (0 is greedy), cut to its `top_k`
        likeliest values, then to the fewest whose mass reaches `top_p`, and renormalised.
        """
        is_one = is_concrete(temperature) and np.ndim(temperature) == 0 and temperature == 1
        if is_one and top_k is None and top_p is None:
            return self
        return self.replace(head=Tempered(self.head, temperature, top_k, top_p))

    def forecast(self, x: Data, horizon: int, *, covariates: Data | None = None) -> Self:
        """The distribution of the `horizon` steps after `x`, from each series' own end.

        `x` is `(..., *event_shape)`, and `covariates` holds the new rows, `(..., horizon, C)`.
        Named columns are matched to the distribution's by name.
        """
        horizon, layout = as_count("horizon", horizon, minimum=0), self._events.layout
        seen = with_gaps("x", self, x)
        events, order = seen._events, self.order
        if order is not None and is_concrete(order):
            if (np.diff(order) != 1).any():
                raise NotImplementedError(
                    f"`forecast` needs the default `order`, which has a future, but got {order}."
                )
            events = events.expand(events.shape).without("order")
        if layout.uses_position:
            raise NotImplementedError(
                "`forecast` cannot extend a head that reads `position=`. Use `covariates=`."
            )
        if self.transform is not None:
            refuse_varying(events.aligned()["transform"], layout, "`forecast`")
        given = seen._value("x", x)
        if covariates is not None:
            warn_if_ends_differ(events, covariates)
            covariates = matched("covariates", covariates, events.names("covariates"))
        expected = None if self.covariates is None else (horizon, self.covariates.shape[-1])
        if expected != (None if covariates is None else covariates.shape[-2:]):
            wanted = f"end in shape {expected}" if expected else "be None"
            raise ValueError(
                f"The forecast's `covariates` must {wanted}, to match the distribution's, but "
                f"got {getattr(covariates, 'shape', None)}."
            )
        shapes = {"the distribution": self.batch_shape, "x": leading(*given)}
        broadcast_batch_shapes(shapes | {"covariates": leading(covariates, 2)})
        arguments = events.map(Event.continued, given, (covariates, 2))
        shape = (horizon, *layout.step_shape)
        return self.replace(event_shape=shape, order=None, lengths=None, observed=None, **arguments)

    def smooth(self, x: Data) -> dict[str, Distribution]:
        """A filter's hidden parts, each given all that is observed of the prefix and of `x`.

        Each is a distribution on the model's scale, with batch shape `(..., n + positions)`, prefix
        first. A NaN in `x` is a gap, if the filter takes gaps.
        """
        if not as_network(self.network).is_exact_under(as_head(self.head)):
            raise NotImplementedError(
                "`smooth` needs one of `ardist.filters` under its own `head`, but got "
                f"{name_of(self.network)} under {name_of(self.head)}."
            )
        seen = with_gaps("x", self, x)
        given = seen._value("x", x)
        shape = np.broadcast_shapes(seen.batch_shape, leading(*given))
        parts = seen._events.map(Event.smooth, given)
        return {name: unstack(part, shape, part.support) for name, part in parts.items()}

    def replace(self, **arguments: Any) -> Self:
        """A copy with other constructor arguments: how a fitted model moves to a new series.

        Named columns are matched by name to those that they replace, unless the network is new too.
        """
        known = ("network", "head", "event_shape", "order", *ARRAYS, "transform", "validate_args")
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(f"`replace` takes the arguments {known}, but got {unknown}.")
        validate, parts = arguments.pop("validate_args", None), dict(self._events.parts)
        stale = arguments if "network" in arguments else ()
        names = {name: self._events.names(name) for name in ARRAYS if name not in stale}
        for name in arguments.keys() & {"network", "head"}:
            parts[name] = parts[name].holding(arguments.pop(name))
        # The new distribution is packed afresh, and would forget which axes `vmap` had stacked
        # on this one. So they become ordinary batch axes first.
        parts = Events(parts, self._events.layout).aligned()
        current: dict[str, Any] = {
            name: parts[name].value if name in parts else None for name in (*ARRAYS, "transform")
        }
        current["order"] = decode_order(parts["order"].value) if "order" in parts else None
        current |= {"event_shape": self.event_shape, "expanded": leading(parts["marker"].value, 1)}
        is_same = not arguments.keys() & {"prefix", "prefix_lengths"}
        current["prefix_is_whole"] = is_same and not self._events.layout.prefix_has_gaps
        events = build_events(
            parts["network"], parts["head"], known_names=names, **current | arguments
        )
        if (
            table := self._events.names(TABLE)
        ) is not None and events.layout.event_shape == self.event_shape:
            require_order("observed", arguments.get("observed"), table)
            events = events.named(TABLE, table)
        new = self._with(events)
        if validate is not None:
            new._validate_args = validate
        return new

    def impute(
        self,
        key: PRNGKeyArray,
        x: Data,
        observed: Data,
        num_draws: int,
        *,
        num_particles: int | None = None,
    ) -> imputation.Imputation:
        """Draws of `x`, `(..., *event_shape)`, given its `observed` positions, `(..., *positions)`.

        They are exact wherever `observed=` is allowed, and then `observed` may mark parts of steps.
        They are exact too if the observed values come first in the order. Otherwise they come from
        sequential Monte Carlo, by default with `max(num_draws, 1024)` particles, and a warning
        says if those collapse.
        """
        if self._events.takes_gaps:
            given = also_observed(self, self.replace(observed=observed).observed)
            return imputation.impute_exactly(given._events, key, given._value("x", x)[0], num_draws)
        return imputation.impute(self._events, key, x, observed, num_draws, num_particles)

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
        refuse_missing("mask", flags := as_array("mask", mask))
        return _SeriesMask(self, flags)


class _SeriesMask(MaskedDistribution):
    """NumPyro's mask, which checks the value before broadcasting hides its shape."""

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        events = self.base_dist._events
        value = as_value("value", value, events)
        warn_if_time_is_a_batch_axis(events, leading(value, self.event_dim))
        return super().log_prob(value)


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
            f"`vmap_over` maps the parts, the transform and {ARRAYS}, but got {unknown}."
        )
    parts: dict[str, Any] = {name: axes.get(name) for name in d._events.parts}
    return d._with(Events(parts, d._events.layout))
