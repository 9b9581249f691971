"""Non-centred latent series."""

from __future__ import annotations

import copy
from itertools import dropwhile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from jaxtyping import Array, PyTree
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.infer.reparam import Reparam

from .._data.containers import Data
from .._tails.families import without_accurate_tails
from .._tails.log_space import normal
from .._tails.quantiles import Tails, quantile
from .._util import loops
from .._util.compat import active_handlers, depends_on
from ..distribution import AutoregressiveDistribution, layout_of, with_arguments
from ..heads import AbstractHead, Traits
from ..heads._adapter import as_head
from ..heads._interface import Head, Position
from ..heads._spline import SplineTransformedNormal
from .sites import ROLE, Role, for_latent_draws, rewrap, unwrap

_LOCATION_SCALE = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.MultivariateNormal,
    dist.MultivariateStudentT,
)

_FAR = 3.5  # of an innovation


class InnovationReparam(Reparam):
    """Non-centres a latent series, in `numpyro.handlers.reparam`.

    It samples the standardised innovations as `<name>_base`, with the series' shape, and runs
    the recursion on them. They are of the head's own family if that is a location-scale one with a
    fixed shape. Under any other continuous head they are normal, and pass through its quantiles.
    """

    def __call__(
        self, name: str, fn: Distribution, obs: Data | None
    ) -> tuple[Distribution | None, Data | None]:
        if obs is not None or _is_set_outside(name, fn):
            return fn, obs
        d, _ = unwrap(fn)
        if not isinstance(d, AutoregressiveDistribution):
            raise TypeError(
                f"InnovationReparam needs an AutoregressiveDistribution, but '{name}' is a "
                f"{type(fn).__name__}."
            )
        if layout_of(d).has_masses:
            raise NotImplementedError(
                f"InnovationReparam needs a continuous head, but some values of '{name}' have a "
                "mass."
            )
        if d.scored is not None:
            raise ValueError(
                f"The latent series '{name}' has `scored`, so its other steps would have no "
                "density. Leave `scored` out."
            )
        # The padding has innovations too, and neither they nor their density read the network.
        covariates = None if d.covariates is None else jnp.nan_to_num(d.covariates)
        innovations = with_arguments(
            d,
            head=_Standardized(d.head),
            lengths=None,
            observed=None,
            transform=None,
            covariates=covariates,
        )
        prior = rewrap(fn, innovations.expand(d.batch_shape))
        base = numpyro.sample(f"{name}_base", prior, infer={ROLE: Role.INNOVATIONS})
        driven = with_arguments(d, head=_GivenInnovations(d.head, base, d.event_dim), observed=None)
        return None, for_latent_draws(driven).sample(jax.random.key(0))


def _is_set_outside(name: str, fn: Distribution) -> bool:
    """Whether a handler outside `reparam` fixes the site, which it cannot do to a deterministic."""
    site = {"type": "sample", "name": name, "fn": fn, "is_observed": False, "infer": {}}
    for outer in dropwhile(lambda h: not isinstance(h, handlers.reparam), active_handlers()[::-1]):
        if isinstance(outer, handlers.scope | handlers.condition):
            outer.process_message(site)
        elif isinstance(outer, handlers.do) and site["name"] in (outer.data or ()):
            return True
    return bool(site["is_observed"])


def _location_scale(head: Head, outputs: PyTree, position: Position) -> Distribution | None:
    """The step's distribution, if it is of such a family and the past does not set its shape."""

    def unwrapped(outputs: PyTree) -> Distribution:
        step = as_head(head)(outputs, position)
        return step.base_dist if isinstance(step, dist.Independent) else step

    if not isinstance(step := unwrapped(outputs), _LOCATION_SCALE):
        return None
    is_t = isinstance(step, dist.StudentT | dist.MultivariateStudentT)
    moves = is_t and depends_on(lambda x: unwrapped(x).df, outputs)
    return None if moves else step


class _Standardized(eqx.Module):
    """The distribution of one step's innovation."""

    head: Head

    def __call__(self, outputs: PyTree, position: Position) -> dist.Distribution:
        shape = as_head(self.head)(outputs, position).event_shape
        inner = _location_scale(self.head, outputs, position)
        if inner is None or isinstance(inner, dist.Normal | dist.MultivariateNormal):
            return dist.Normal(jnp.zeros(shape)).to_event()
        standard = copy.copy(inner)
        if inner.event_shape:
            standard.loc, standard.scale_tril = jnp.zeros(shape), jnp.eye(*shape)
            return standard
        standard.loc, standard.scale = jnp.zeros(shape), jnp.ones(shape)
        return standard.to_event(len(shape))


def _from_normal(step: Distribution, noise: Array) -> Array:
    if isinstance(step, SplineTransformedNormal):
        return step.from_noise(noise)
    if step.event_shape:
        raise NotImplementedError(
            "For vector steps, InnovationReparam needs one location-scale family for all the "
            f"entries, such as a multivariate normal, but these have the support {step.support}."
        )
    if isinstance(step, dist.LogNormal):
        return jnp.exp(step.loc + step.scale * noise)
    if isinstance(step, Tails):
        return quantile(step, normal(noise))
    if without_accurate_tails(step) is not None:
        return step.icdf(ndtr(noise))
    # An `icdf` is faster than bisection, but loses the upper tail as its argument rounds to 1.
    return loops.cond(
        jnp.abs(noise) < _FAR,
        lambda: step.icdf(ndtr(jnp.clip(noise, -_FAR, _FAR))),
        lambda: quantile(step, normal(noise)),
    )


class _GivenInnovations(AbstractHead):
    """The head whose only value at each position is the one that these innovations give."""

    head: Head
    innovations: Array
    event_dim: int = eqx.field(static=True)

    traits = Traits(reads_position=True, is_loc_scale=True)
    num_params = None

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"innovations": constraints.independent(constraints.real, self.event_dim)}

    def distribution(self, outputs: PyTree, position: Position) -> Distribution:
        step = as_head(self.head)(outputs, position)
        noise = self.innovations.reshape(-1, *step.event_shape)
        noise = noise[position] if len(noise) else noise.sum(0)
        if (inner := _location_scale(self.head, outputs, position)) is None:
            value = _from_normal(step, noise)
        else:
            value = inner.loc + (
                inner.scale_tril @ noise if inner.event_shape else inner.scale * noise
            )
        return dist.Delta(value, event_dim=step.event_dim, validate_args=False)
