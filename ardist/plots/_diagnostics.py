"""Plots of how well a model fits its data, and of what its network reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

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
from ._axes import one_panel, row_of_panels, shorten_date_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REPLICATES = 199
_BINS = 10
_MAX_LAG = 30


@quick_jit
def _pit(key: PRNGKeyArray, d: AutoregressiveDistribution, x: Array) -> Array:
    """Returns each value's probability integral transform (PIT), estimated from draws.

    The estimate is the value's rank among draws from its conditional, with ties broken at random.
    Under the model it is exactly uniform, for any head.
    """
    draw_key, tie_key = jax.random.split(key)
    replicates = d.conditionals(x).sample(draw_key, (_REPLICATES,))
    num_tied = 1 + (replicates == x).sum(0)  # The value itself counts too.
    rank_among_ties = num_tied * jax.random.uniform(tie_key, replicates.shape[1:])
    return ((replicates < x).sum(0) + rank_among_ties) / (_REPLICATES + 1)


def _in_order(d: AutoregressiveDistribution, values: np.ndarray) -> np.ndarray:
    """Rearranges `(..., *event_shape)` values as `(..., steps, entries)`, in generation order."""
    steps = layout_of(d).steps
    values = values.reshape(*values.shape[: -d.event_dim], steps, math.prod(d.step_shape))
    order = np.broadcast_to(np.arange(steps) if d.order is None else d.order, values.shape[:-1])
    return np.take_along_axis(values, order[..., None], -2)


def calibration(
    key: PRNGKeyArray, d: AutoregressiveDistribution, x: Data, *, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """Plots whether a model's one-step predictions are calibrated.

    A value's probability integral transform (PIT) is its rank among draws from its conditional
    distribution. The left panel is the histogram of the PIT values, which is flat under the right
    model. A U shape means that the predictions are too narrow. The right panel is the
    autocorrelation of their normal scores, which is zero under the right model. The grey bands are
    95% intervals.

    The series of a panel are pooled, and so are the entries of vector steps. The head needs a
    sampler, but no `cdf`.

    Args:
        key: The random key for the draws.
        d: The model.
        x: The data, of shape `(..., *event_shape)`. A NaN is a gap, if the model takes gaps.
        axes: Two Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes of the histogram and of the autocorrelation.

    Examples:
        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 50)
        >>> x = d.sample(jax.random.key(0))
        >>> [ax.get_xlabel() for ax in ardist.plots.calibration(jax.random.key(1), d, x)]
        ['PIT', 'lag']
    """
    require_distribution("d", d)
    layout_of(d).require_sampler()
    d, x = read_data(d, "x", x, with_gaps=True, reorders=True)
    pit = np.asarray(_pit(as_key(key), d, checked_data(d, "x", x)[0]))
    step_axes = [None] * len(d.step_shape)
    is_counted = np.broadcast_to(d.counted[(..., *step_axes)], pit.shape)
    pit = _in_order(d, pit)
    is_counted = _in_order(d, is_counted)

    axes = row_of_panels(axes, 2)
    histogram_ax, correlogram_ax = axes
    margin = 1.96 * np.sqrt((_BINS - 1) / is_counted.sum())
    edges = np.linspace(0, 1, _BINS + 1).tolist()
    histogram_ax.hist(pit[is_counted], edges, density=True, edgecolor="white")
    histogram_ax.axhspan(max(1 - margin, 0), 1 + margin, color="grey", alpha=0.3, linewidth=0)
    histogram_ax.set(xlabel="PIT", ylabel="density", xlim=(0, 1))

    normal_scores = ndtri(pit.astype(float).clip(1e-6, 1 - 1e-6))
    _correlogram(correlogram_ax, np.moveaxis(np.where(is_counted, normal_scores, np.nan), -2, 0))
    return axes


def _times(d: AutoregressiveDistribution) -> np.ndarray:
    """Returns the time of each position, or its index if there are no times: `(..., steps)`."""
    timeline = labels_of(d).timeline
    return np.arange(layout_of(d).steps) if timeline is None else timeline.dates


def _correlogram(ax: Axes, scores: np.ndarray) -> None:
    """Draws the autocorrelation along the first axis, pooled over the others and skipping NaN."""
    is_known = np.isfinite(scores)
    scores = np.where(is_known, scores - scores[is_known].mean(), 0)
    lags = np.arange(1, min(len(scores), _MAX_LAG + 1))
    correlations = [(scores[lag:] * scores[:-lag]).sum() / (scores**2).sum() for lag in lags]
    ax.bar(lags, correlations, width=0.5)
    margin = 1.96 / np.sqrt(is_known.sum())
    ax.axhspan(-margin, margin, color="grey", alpha=0.3, linewidth=0)
    ax.set(xlabel="lag", ylabel="autocorrelation of residuals")


def residuals(
    key: PRNGKeyArray, d: AutoregressiveDistribution, x: Data, *, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """Plots a model's quantile residuals over time, their autocorrelation and their Q-Q plot.

    The residuals are those of `d.residuals`. Under the right model they are independent standard
    normals, so about 95% of the points and of the bars lie within the grey bands, and the Q-Q plot
    follows the diagonal.

    The series of a panel are pooled, and so are the entries of vector steps. Over time, each entry
    has a different colour.

    Args:
        key: The random key that randomises the residuals of discrete values.
        d: The model. Its steps must be scalars, or vectors with independent entries. For other
            vectors, use `calibration`.
        x: The data, of shape `(..., *event_shape)`. If it has times, they label the first panel.
        axes: Three Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes of the residuals over time, of their autocorrelation, and of the Q-Q plot.

    Examples:
        The residuals of a random walk with unit noise are its changes:

        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(1.0), 4)
        >>> over_time, _, _ = ardist.plots.residuals(jax.random.key(0), d, [1.0, 3.0, 2.0, 2.5])
        >>> print(over_time.lines[0].get_ydata().round(2))
        [ 1.   2.  -1.   0.5]
    """
    require_distribution("d", d)
    d, x = read_data(d, "x", x, reorders=True)
    scores = np.asarray(d.residuals(key, x), float)
    steps = layout_of(d).steps
    batch_shape = scores.shape[: -d.event_dim]
    # This has the shape (entries, steps, series).
    scores_by_entry = scores.reshape(math.prod(batch_shape), steps, -1).T
    axes = row_of_panels(axes, 3, (12, 3.2))
    time_ax, correlogram_ax, qq_ax = axes

    time = np.broadcast_to(_times(d), (*batch_shape, steps)).reshape(-1, steps).T
    for entry, entry_scores in enumerate(scores_by_entry):
        time_ax.plot(time, entry_scores, ".", color=f"C{entry}", markersize=3)
    time_ax.axhspan(-1.96, 1.96, color="grey", alpha=0.3, linewidth=0)
    time_ax.set(ylabel="quantile residual")
    shorten_date_labels(time_ax)

    _correlogram(correlogram_ax, np.moveaxis(_in_order(d, scores), -2, 0))

    sorted_scores = np.sort(scores[np.isfinite(scores)])
    normal_quantiles = ndtri((np.arange(len(sorted_scores)) + 0.5) / len(sorted_scores))
    qq_ax.plot(normal_quantiles, sorted_scores, ".", markersize=3)
    qq_ax.axline((0, 0), slope=1, color="grey", linewidth=1)
    qq_ax.set(xlabel="normal quantile", ylabel="residual")
    return axes


def surprise(d: AutoregressiveDistribution, x: Data, *, ax: Axes | None = None) -> Axes:
    """Plots how surprising each value is to a model: its negative log probability, in nats.

    A series is drawn as a line, and an image as a heat map. The peaks show where the model predicts
    badly.

    Args:
        d: The model.
        x: The data, of shape `(..., *event_shape)`. The plot shows the mean over several events,
            and over the channels of an image. Gaps and padding are left out.
        ax: The Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes.

    Examples:
        Under a random walk with unit noise, the surprise is `0.92 + change**2 / 2`:

        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(1.0), 3)
        >>> ax = ardist.plots.surprise(d, [0.0, 4.0, 4.0])
        >>> [round(float(nats), 2) for nats in ax.lines[0].get_ydata()]
        [0.92, 8.92, 0.92]
    """
    require_distribution("d", d)
    d, x = read_data(d, "x", x, with_gaps=True)
    position_shape = layout_of(d).position_shape
    log_probs = np.asarray(d.step_log_probs(x))
    is_left_out = ~np.broadcast_to(d.counted, log_probs.shape)
    nats = np.ma.array(-log_probs, mask=is_left_out).reshape(-1, *position_shape).mean(0)
    label = "surprise (nats)"
    if nats.ndim == 1:
        ax = one_panel(ax)
        timeline = labels_of(d).timeline
        is_dated = timeline is not None and timeline.is_shared
        ax.plot(_times(d) if is_dated else np.arange(len(nats)), nats, linewidth=1)
        ax.set(xlabel="time" if is_dated else "position", ylabel=label)
        shorten_date_labels(ax)
    else:
        ax = one_panel(ax, size=(5, 4))
        image = ax.imshow(nats.reshape(*position_shape[:2], -1).mean(2))
        ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def dependencies(report: Report, *, ax: Axes | None = None) -> Axes:
    """Plots which values each step's outputs depend on, as the causality check found.

    The pixel in row `t` and column `s` is coloured if the outputs at step `t` changed when the
    value at step `s` was changed. It is blue if `s` is earlier than `t`. Otherwise it is red, and
    marks a leak, which means that the model is not a distribution.

    Args:
        report: The result of `d.check(key)`, which tests up to 1,024 steps.
        ax: The Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes.

    Examples:
        Each step of an AR(1) model reads only the step before it:

        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.5]), heads.Bernoulli(), 3)
        >>> ax = ardist.plots.dependencies(d.check(jax.random.key(0)))
        >>> is_coloured = (np.asarray(ax.images[0].get_array()) < 255).any(-1)
        >>> print(is_coloured.astype(int))
        [[0 0 0]
         [1 0 0]
         [0 1 0]]
    """
    if not isinstance(report, Report):
        raise TypeError(f"`report` must be what `d.check(key)` returned, but got {report!r:.80}.")
    result = report["causality"]
    if result.pattern is None or result.steps is None:
        raise ValueError(f"The causality check found no pattern: {result.message}.")
    white_blue_red = np.array([[255, 255, 255], [31, 119, 180], [214, 39, 40]], np.uint8)
    ax = one_panel(ax, size=(4.5, 4.5))
    steps = result.steps
    would_leak = steps[:, None] <= steps
    ax.imshow(white_blue_red[np.where(result.pattern, np.where(would_leak, 2, 1), 0)])
    ticks = np.arange(0, len(steps), math.ceil(len(steps) / 8))
    ax.set_xticks(ticks, steps[ticks])
    ax.set_yticks(ticks, steps[ticks])
    ax.set(xlabel="value at step", ylabel="output at step")
    return ax
