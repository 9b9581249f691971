"""Non-centred latent series."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution, constraints
from numpyro.infer.reparam import Reparam

from .._base.containers import Data
from .._base.private_names import trace_dependence
from ..heads import AbstractHead, Traits
from ..heads._adapter import as_head
from ..heads._interface import Head, Position
from .sites import rewrap, unwrap

_LOCATION_SCALE = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.MultivariateNormal,
)


class InnovationReparam(Reparam):
    """Non-centres a latent series, in `numpyro.handlers.reparam`.

    It samples the standardised innovations as `<name>_base`, with the series' shape, and runs
    the recursion on them. The head must be of a location-scale family, with any `df` fixed.
    """

    def __call__(
        self, name: str, fn: Distribution, obs: Data | None
    ) -> tuple[Distribution | None, Data]:
        if obs is not None:
            return fn, obs
        d, _ = unwrap(fn)
        if d is None:
            raise TypeError(
                f"InnovationReparam needs an AutoregressiveDistribution, but '{name}' is a "
                f"{type(fn).__name__}."
            )
        # The padding has innovations too, and neither they nor their density read the network.
        covariates = None if d.covariates is None else jnp.nan_to_num(d.covariates)
        innovations = d.replace(
            head=_Standardized(d.head),
            lengths=None,
            observed=None,
            transform=None,
            covariates=covariates,
        )
        base = numpyro.sample(f"{name}_base", rewrap(fn, innovations.expand(d.batch_shape)))
        driven = d.replace(head=_Driven(d.head, base, d.event_dim), observed=None)
        return None, driven.sample(jax.random.key(0))


class _Standardized(eqx.Module):
    """The head with location 0 and scale 1."""

    head: Head

    def __call__(self, outputs: PyTree, position: Position) -> dist.Distribution:
        step = as_head(self.head)(outputs, position)
        inner = _location_scale(step)
        if isinstance(inner, dist.Normal | dist.MultivariateNormal):
            return dist.Normal(jnp.zeros(step.event_shape)).to_event()
        standard = copy.copy(inner)
        standard.loc, standard.scale = jnp.zeros(step.event_shape), jnp.ones(step.event_shape)
        return standard.to_event(step.event_dim)


def _location_scale(step: Distribution) -> Distribution:
    inner = step.base_dist if isinstance(step, dist.Independent) else step
    if not isinstance(inner, _LOCATION_SCALE):
        raise NotImplementedError(
            "InnovationReparam needs a head that gives one of NumPyro's location-scale families "
            f"({', '.join(family.__name__ for family in _LOCATION_SCALE)}), but got "
            f"{type(inner).__name__}. For a positive series, model its log."
        )
    return inner


class _Driven(AbstractHead):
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
        def shape_parameters(outputs: PyTree) -> list[Array]:
            return jax.tree.leaves(_Standardized(self.head)(outputs, 0))

        if any(jax.tree.leaves(trace_dependence(shape_parameters, outputs)[1])):
            raise NotImplementedError(
                "InnovationReparam needs innovations that do not depend on the past, but the "
                "network sets the head's `df`. Fix it in the head, as in `StudentT(df=4.0)`."
            )
        step = as_head(self.head)(outputs, position)
        inner, noise = _location_scale(step), self.innovations.reshape(-1, *step.event_shape)
        noise = noise[position] if len(noise) else noise.sum(0)
        change = inner.scale_tril @ noise if inner.event_shape else inner.scale * noise
        return dist.Delta(inner.loc + change, event_dim=step.event_dim, validate_args=False)
