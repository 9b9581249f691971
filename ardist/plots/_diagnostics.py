"""Plots of how well a model fits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import ndtri

from .._checks import Report
from .._data.containers import Data
from .._util.arrays import as_key
from .._util.compiling import quick_jit
from ..distribution import (
    AutoregressiveDistribution,
    checked_data,
    labels_of,
    layout_of,
    read_data,
    require_distribution,
)
from ._axes import new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REPLICATES = 199
_BINS = 10
_MAX_LAG = 30


@quick_jit
def _pit(key: PRNGKeyArray, d: AutoregressiveDistribution, x: Array) -> Array:
    """Each value's rank among draws from its conditional, with ties broken at random.

    Under the model that is exactly uniform, for any head.
    """
    draw_key, tie_key = jax.random.split(key)
    replicates = d.conditionals(x).sample(draw_key, (_REPLICATES,))
    ties = (1 + (replicates == x).sum(0)) * jax.random.uniform(tie_key, replicates.shape[1:])
    return ((replicates < x).sum(0) + ties) / (_REPLICATES + 1)


def _in_order(d: AutoregressiveDistribution, values: np.ndarray) -> np.ndarray:
    """From `(..., *event_shape)` to `(..., steps, components)`, in the order of generation."""
    steps = layout_of(d).steps
    values = values.reshape(*values.shape[: -d.event_dim], steps, math.prod(d.step_shape))
    order = np.broadcast_to(np.arange(steps) if d.order is None else d.order, values.shape[:-1])
    return np.take_along_axis(values, order[..., None], -2)


def calibration(
    key: PRNGKeyArray, d: AutoregressiveDistribution, x: Data, *, axes: Any = None
) -> Any:
    """The histogram of the one-step PIT values, and the autocorrelation of their normal scores.

    Under the right model the first is flat and the second is zero, each within its grey 95% band.
    Series and the components of vector steps are pooled.

    Args:
        key: Seeds the draws that the values are ranked among.
        d: The distribution.
        x: `(..., *event_shape)` data.
        axes: Two axes to draw in.
    """
    require_distribution("d", d)
    layout_of(d).require_sampler()
    d, x = read_data(d, "x", x, with_gaps=True, reorders=True)
    pit = np.asarray(_pit(as_key(key), d, checked_data(d, "x", x)[0]))
    counted = np.broadcast_to(d.counted[(..., *[None] * len(d.step_shape))], pit.shape)
    pit, counted = _in_order(d, pit), _in_order(d, counted)
    axes, count = new_axes(axes, 2), counted.sum()
    histogram, correlogram = axes
    margin = 1.96 * np.sqrt((_BINS - 1) / count)
    histogram.hist(pit[counted], np.linspace(0, 1, _BINS + 1), density=True, edgecolor="white")
    histogram.axhspan(max(1 - margin, 0), 1 + margin, color="grey", alpha=0.3, linewidth=0)
    histogram.set(xlabel="PIT", ylabel="density", xlim=(0, 1))

    scores = ndtri(pit.astype(float).clip(1e-6, 1 - 1e-6))
    _correlogram(correlogram, np.moveaxis(np.where(counted, scores, np.nan), -2, 0))
    return axes


def _times(d: AutoregressiveDistribution) -> np.ndarray:
    """`(..., steps)`: the time of each position, or else its number."""
    timeline = labels_of(d).timeline
    return np.arange(layout_of(d).steps) if timeline is None else timeline.dates


def _correlogram(ax: Axes, scores: np.ndarray) -> None:
    """Along the first axis, pooled over the others. A NaN is left out."""
    is_known = np.isfinite(scores)
    scores = np.where(is_known, scores - scores[is_known].mean(), 0)
    lags = np.arange(1, min(len(scores), _MAX_LAG + 1))
    ax.bar(lags, [(scores[k:] * scores[:-k]).sum() / (scores**2).sum() for k in lags], width=0.5)
    ax.axhspan(*np.array([-1.96, 1.96]) / np.sqrt(is_known.sum()), color="grey", alpha=0.3, lw=0)
    ax.set(xlabel="lag", ylabel="autocorrelation of residuals")


def residuals(
    key: PRNGKeyArray, d: AutoregressiveDistribution, x: Data, *, axes: Any = None
) -> Any:
    """The quantile residuals over time, their autocorrelation, and their normal Q-Q plot.

    Under the right model they are independent standard normals. The series of a panel are pooled,
    and so are the entries of a step, which have a colour each.

    Args:
        key: Randomises the residuals of discrete values.
        d: The distribution, of scalar steps or of independent entries.
        x: `(..., *event_shape)` data. Its times label the horizontal axis.
        axes: Three axes to draw in.
    """
    require_distribution("d", d)
    d, x = read_data(d, "x", x, reorders=True)
    scores = np.asarray(d.residuals(key, x), float)
    steps, batch_shape = layout_of(d).steps, scores.shape[: -d.event_dim]
    by_position = np.moveaxis(scores.reshape(math.prod(batch_shape), steps, -1), 1, 0)
    over_time, correlogram, quantiles = axes = new_axes(axes, 3, (12, 3.2))
    time = np.broadcast_to(_times(d), (*batch_shape, steps)).reshape(-1, steps).T
    for entry, of_entry in enumerate(np.moveaxis(by_position, -1, 0)):
        over_time.plot(time, of_entry, ".", color=f"C{entry}", markersize=3)
    over_time.axhspan(-1.96, 1.96, color="grey", alpha=0.3, linewidth=0)
    over_time.set(ylabel="quantile residual")
    _correlogram(correlogram, np.moveaxis(_in_order(d, scores), -2, 0))
    ordered = np.sort(scores[np.isfinite(scores)])
    quantiles.plot(
        ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)), ordered, ".", markersize=3
    )
    quantiles.axline((0, 0), slope=1, color="grey", linewidth=1)
    quantiles.set(xlabel="normal quantile", ylabel="residual")
    return axes


def surprise(d: AutoregressiveDistribution, x: Data, *, ax: Axes | None = None) -> Axes:
    """Minus each step's log probability: a line for a series, and a map for an image.

    Args:
        d: The distribution.
        x: `(..., *event_shape)` data. Events are averaged, and so are an image's channels.
        ax: Where to draw.
    """
    require_distribution("d", d)
    d, x = read_data(d, "x", x, with_gaps=True)
    positions, terms = layout_of(d).position_shape, np.asarray(d.step_log_probs(x))
    padding = ~np.broadcast_to(d.counted, terms.shape)
    nats = np.ma.array(-terms, mask=padding).reshape(-1, *positions).mean(0)
    label = "surprise (nats)"
    if nats.ndim == 1:
        ax = new_axes(ax)
        timeline = labels_of(d).timeline
        is_dated = timeline is not None and timeline.is_shared
        ax.plot(_times(d) if is_dated else np.arange(len(nats)), nats, linewidth=1)
        ax.set(xlabel="time" if is_dated else "position", ylabel=label)
    else:
        ax = new_axes(ax, size=(5, 4))
        ax.figure.colorbar(ax.imshow(nats.reshape(*positions[:2], -1).mean(2)), ax=ax, label=label)
    return ax


def dependencies(report: Report, *, ax: Axes | None = None) -> Axes:
    """Which steps' outputs moved with which values in the causality check. Leaks are red.

    Args:
        report: What `d.check(key)` returned. It tests up to 1,024 steps.
        ax: Where to draw.
    """
    if not isinstance(report, Report):
        raise TypeError(f"`report` must be what `d.check(key)` returned, but got {report!r:.80}.")
    result = report["causality"]
    if result.pattern is None or result.steps is None:
        raise ValueError(f"The causality check found no pattern: {result.message}.")
    colours = np.array([[255, 255, 255], [31, 119, 180], [214, 39, 40]], np.uint8)
    ax, steps = new_axes(ax, size=(4.5, 4.5)), result.steps
    ax.imshow(colours[result.pattern * (1 + (steps[:, None] <= steps))])
    ticks = np.arange(0, len(steps), -(-len(steps) // 8))
    ax.set_xticks(ticks, steps[ticks])
    ax.set_yticks(ticks, steps[ticks])
    ax.set(xlabel="value at step", ylabel="output at step")
    return ax
