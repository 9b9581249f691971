"""Raises in place of a concrete result that stands for a failure."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform

from .._util.arrays import is_concrete
from .._util.elementwise import flatten_chain
from .._util.precision import lost_noise_of_draws, refuse_lost_noise
from .batch import Events
from .values import in_support

_FEWEST_VALUES = 32
_MISSING_COVARIATES = (
    "The covariates are missing at a gap, where the model needs them. Fill them in."
)


def _cause(events: Events) -> str:
    if events.layout.covariates_have_gaps:
        return _MISSING_COVARIATES
    if events.layout.is_constrained:
        return (
            "The model gave no mass to any value that the automaton allows, or the network gave "
            "NaN. Call `constrained` before `tempered`, or use `sample_given`."
        )
    if events.layout.has_masses:
        return (
            "A count is too large for JAX's integers, or the network gave NaN. For counts past "
            "2e9, call `numpyro.enable_x64()`. If they explode, let the network read their logs, "
            "through `networks.Transformed`."
        )
    overflow = (
        "The series overflows, or the network gave NaN. Keep its recursion stationary, or draw "
        "fewer steps."
    )
    if events.transform is None:
        return overflow
    return (
        "The model drew a value that `transform` cannot map and map back. Use one that takes every "
        f"real number, such as `ardist.transforms.BoxCox`. Or else: {overflow}"
    )


def refuse_failed_draws(draws: Array, events: Events) -> None:
    """Raises on a concrete draw that is NaN, infinite or -1, outside the padding."""
    whole = replace(events, observed=None)
    if not (is_concrete(draws) and draws.size and is_concrete(has_value := whole.has_value)):
        return
    layout, values = events.layout, np.asarray(draws)
    failed = ~np.isfinite(values).all(layout.step_axes)
    if layout.has_masses and (marked := (values == -1).any(layout.step_axes)).any():
        inside = in_support(draws, whole)
        failed |= marked & (False if inside is None else ~inside)
    if (failed := failed & has_value).any():
        index = tuple(np.argwhere(failed)[0].tolist())
        share = failed.reshape(-1, layout.steps).any(1).mean()
        raise ValueError(
            f"{share:.2%} of the draws failed, the first with {values[index]} at {index}. "
            + _cause(events)
        )


def refuse_draws_without_noise(draws: Array, events: Events) -> None:
    """Raises if float32 has lost the noise of concrete draws from `events`."""
    layout = events.layout
    if layout.has_masses or not (layout.has_density and draws.size and is_concrete(draws)):
        return
    links = [] if events.transform is None else flatten_chain(events.transform.value)
    if not all(isinstance(link, AffineTransform) for link in links):  # which may saturate
        return
    shape = -1, math.prod(events.shape), layout.steps, math.prod(layout.step_shape)
    # One draw of each series shows its noise. Short ones are joined end to end.
    first = np.asarray(draws).reshape(shape)[: -(-_FEWEST_VALUES // layout.steps)]
    sequences = first.transpose(1, 3, 0, 2).reshape(-1, len(first) * layout.steps)
    refuse_lost_noise("the draws", lost_noise_of_draws(sequences.astype(float)))


def refuse_failed_scores(scores: Array, events: Events) -> None:
    if is_concrete(scores) and (count := np.isnan(np.asarray(scores)).sum()):
        cause = (
            "The network overflows or gives NaN, or its outputs are no valid parameters of the "
            "head. Keep a recursion stationary and invertible, and run `check`."
        )
        cause = _MISSING_COVARIATES if events.layout.covariates_have_gaps else cause
        raise ValueError(f"{count} of the {math.prod(scores.shape)} log densities are NaN. {cause}")
