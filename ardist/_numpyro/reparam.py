"""Defines `InnovationReparam`, which non-centres a latent series."""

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
from .._tails.families import find_family_without_tails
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

_LOCATION_SCALE_FAMILIES = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.MultivariateNormal,
    dist.MultivariateStudentT,
)

_MAX_ICDF_INNOVATION = 3.5  # For a larger normal innovation, `icdf` is not accurate enough.


class InnovationReparam(Reparam):
    """Non-centres a latent series, as a reparameteriser for `numpyro.handlers.reparam`.

    The model samples the standardised innovations as the site `<name>_base`, which has the shape of
    the series. The series is computed from them step by step, and becomes the deterministic site
    `<name>`. This works for any network and any continuous head:

    | the head gives | the innovation `e[t]` is | the value `x[t]` is |
    |-|-|-|
    | a location-scale family of fixed shape | standard in that family | `loc + scale * e[t]` |
    | any other scalar family, with CDF `F` | standard normal | `F^-1(Phi(e[t]))` |

    Non-centre a series when one observation says less about its step than the previous step does,
    as with small counts or volatility. For counts in the hundreds, leave the series centred.
    Non-centring also lets NumPyro's Gibbs kernels and autoguides fit a series with latent bounds.

    Examples:
        One unit innovation under a scale of 2 gives a value of 2, which this AR then halves:

        >>> from numpyro import handlers
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> @handlers.reparam(config={"x": ardist.InnovationReparam()})
        ... def model():
        ...     d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(2.0), 3)
        ...     return numpyro.sample("x", d)
        >>> handlers.substitute(model, {"x_base": jnp.array([1.0, 0.0, 0.0])})().tolist()
        [2.0, 1.0, 0.5]
    """

    def __call__(
        self, name: str, fn: Distribution, obs: Data | None
    ) -> tuple[Distribution | None, Data | None]:
        if obs is not None or _is_fixed_by_outer_handler(name, fn):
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
        # The padding has innovations too. Its covariates may be NaN, and can be replaced because
        # neither the innovations nor their density depend on the network's outputs.
        covariates = None if d.covariates is None else jnp.nan_to_num(d.covariates)
        innovations_d = with_arguments(
            d,
            head=_Standardized(d.head),
            lengths=None,
            observed=None,
            transform=None,
            covariates=covariates,
        )
        prior = rewrap(fn, innovations_d.expand(d.batch_shape))
        innovations = numpyro.sample(f"{name}_base", prior, infer={ROLE: Role.INNOVATIONS})
        point_mass_head = _GivenInnovations(d.head, innovations, d.event_dim)
        deterministic_d = with_arguments(d, head=point_mass_head, observed=None)
        # Every step is a point mass, so the key has no effect.
        return None, for_latent_draws(deterministic_d).sample(jax.random.key(0))


def _is_fixed_by_outer_handler(name: str, fn: Distribution) -> bool:
    """Returns True if a `condition` or `do` handler outside `reparam` fixes the site.

    Such a site must stay a sample site, because those handlers cannot fix a deterministic one.
    """
    site = {"type": "sample", "name": name, "fn": fn, "is_observed": False, "infer": {}}
    innermost_first = active_handlers()[::-1]
    for handler in dropwhile(lambda h: not isinstance(h, handlers.reparam), innermost_first):
        if isinstance(handler, handlers.scope | handlers.condition):
            handler.process_message(site)
        elif isinstance(handler, handlers.do) and site["name"] in (handler.data or ()):
            return True
    return bool(site["is_observed"])


def _location_scale_step(head: Head, outputs: PyTree, position: Position) -> Distribution | None:
    """Returns a step's distribution if only its location and scale depend on the past, or None."""

    def step_at(outputs: PyTree) -> Distribution:
        step = as_head(head)(outputs, position)
        return step.base_dist if isinstance(step, dist.Independent) else step

    step = step_at(outputs)
    if not isinstance(step, _LOCATION_SCALE_FAMILIES):
        return None
    is_student_t = isinstance(step, dist.StudentT | dist.MultivariateStudentT)
    has_varying_df = is_student_t and depends_on(lambda x: step_at(x).df, outputs)
    return None if has_varying_df else step


class _Standardized(eqx.Module):
    """A head that gives the distribution of the standardised innovation of each step of `head`."""

    head: Head

    def __call__(self, outputs: PyTree, position: Position) -> dist.Distribution:
        shape = as_head(self.head)(outputs, position).event_shape
        step = _location_scale_step(self.head, outputs, position)
        if step is None or isinstance(step, dist.Normal | dist.MultivariateNormal):
            return dist.Normal(jnp.zeros(shape)).to_event()
        standard = copy.copy(step)
        standard.loc = jnp.zeros(shape)
        if step.event_shape:
            standard.scale_tril = jnp.eye(*shape)
            return standard
        standard.scale = jnp.ones(shape)
        return standard.to_event(len(shape))


def _from_normal(step: Distribution, noise: Array) -> Array:
    """Maps standard normal `noise` to the value at the same quantile of `step`."""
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
    if find_family_without_tails(step) is not None:
        return step.icdf(ndtr(noise))
    # An `icdf` is faster than bisection, but loses the upper tail as its argument rounds to 1.
    return loops.cond(
        jnp.abs(noise) < _MAX_ICDF_INNOVATION,
        lambda: step.icdf(ndtr(jnp.clip(noise, -_MAX_ICDF_INNOVATION, _MAX_ICDF_INNOVATION))),
        lambda: quantile(step, normal(noise)),
    )


class _GivenInnovations(AbstractHead):
    """A head that puts all of a step's mass on the value that its innovation gives under `head`."""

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
        innovations = self.innovations.reshape(-1, *step.event_shape)
        # A series without steps cannot be indexed, but its sum has the shape of one step.
        noise = innovations[position] if len(innovations) else innovations.sum(0)
        location_scale = _location_scale_step(self.head, outputs, position)
        if location_scale is None:
            value = _from_normal(step, noise)
        elif location_scale.event_shape:
            value = location_scale.loc + location_scale.scale_tril @ noise
        else:
            value = location_scale.loc + location_scale.scale * noise
        return dist.Delta(value, event_dim=step.event_dim, validate_args=False)
