"""Pictures of forecasts and of a model's fit. Each takes and returns Matplotlib axes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import CategoricalLogits, Distribution
from scipy.special import ndtri

from ._base.arrays import as_key
from ._base.containers import Data, as_array
from ._checks import Report
from ._distribution import (
    AutoregressiveDistribution,
    as_events,
    position_shape,
    require_distribution,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["calibration", "components", "dependencies", "forecast", "surprise"]

_RIVALS = 199
_BINS = 10
_MAX_LAG = 30


def _axes(given: Any, columns: int = 1, size: tuple[float, float] = (9, 3.2)) -> Any:
    import matplotlib.pyplot as plt

    return (
        plt.subplots(1, columns, figsize=size, layout="constrained")[1] if given is None else given
    )


def _as_time(time: Any, count: int) -> np.ndarray:
    time = np.arange(count) if time is None else time
    time = np.asarray(time.to_timestamp() if hasattr(time, "to_timestamp") else time)
    if time.shape != (count,):
        raise ValueError(f"`time` must have shape ({count},), but has {time.shape}.")
    return time


def forecast(observed: Data, draws: Data, *, time: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The data, then the forecast's median with its central 50% and 90%.

    Args:
        observed: `(steps,)` values. A NaN leaves a gap, so cut any padding off first.
        draws: `(draws, horizon)` paths that follow them.
        time: `(steps + horizon,)` labels of the horizontal axis, such as dates.
        ax: Where to draw.
    """
    observed, draws = np.asarray(as_array("observed", observed)), as_array("draws", draws)
    if observed.ndim != 1 or draws.ndim != 2:
        raise ValueError(
            f"`observed` must have shape (steps,) and `draws` (draws, horizon), but they have "
            f"{observed.shape} and {draws.shape}. Pick one series."
        )
    total = len(observed) + draws.shape[1]
    time = _as_time(time, total)
    ax, (past, future) = _axes(ax), np.split(time, [len(observed)])
    ax.plot(past, observed, color="black", linewidth=1, label="observed")
    is_point = len(future) == 1  # which a line or a filled band would not show
    ax.plot(future, np.median(draws, 0), "o" if is_point else "-", color="C0", label="median")
    for mass, alpha in ((0.5, 0.45), (0.9, 0.25)):
        band = np.quantile(draws, [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        shade, width = (ax.vlines, 8) if is_point else (ax.fill_between, 0)
        shade(future, *band, color="C0", alpha=alpha, linewidth=width, label=f"{mass:.0%}")
    ax.margins(y=0.15)  # room for the legend
    ax.legend(ncols=4, frameon=False)
    return ax


def components(
    parts: Mapping[str, Distribution], *, time: Any = None, axes: "Sequence[Axes] | None" = None
) -> "Sequence[Axes]":
    """A panel for each hidden part of a filter: its mean and central 90%, or its chances.

    Args:
        parts: What `d.smooth(x)` returned for one series. Under `jax.vmap` over posterior draws,
            its first axis holds those, and their spread is added to the band.
        time: `(n + steps,)` labels of the horizontal axis, such as dates.
        axes: One for each part.
    """
    import matplotlib.pyplot as plt

    if not isinstance(parts, Mapping) or not all(
        isinstance(p, Distribution) for p in parts.values()
    ):
        raise TypeError(f"`parts` must be what `d.smooth(x)` returned, but got {parts!r:.80}.")
    if axes is None:
        size = 9, 0.6 + 1.9 * len(parts)
        axes = list(
            np.ravel(plt.subplots(len(parts), sharex=True, figsize=size, layout="constrained")[1])
        )
    if len(axes) != len(parts):
        raise ValueError(f"`axes` must have one for each of {list(parts)}, but has {len(axes)}.")
    for ax, (name, part) in zip(axes, parts.items()):
        if len(part.batch_shape) != 1:
            raise ValueError(
                f"'{name}' must have batch shape (rows,), but has {part.batch_shape}. Smooth "
                "one series."
            )
        ax.set(ylabel=name)
        _draw_part(ax, _as_time(time, part.batch_shape[0]), part)
    return axes


def _draw_part(ax: "Axes", time: np.ndarray, part: Distribution) -> None:
    # The arrays are read directly, because the shapes do not show what `vmap` has stacked.
    if isinstance(part, CategoricalLogits):
        chances = np.asarray(jax.nn.softmax(part.logits))
        chances = chances.reshape(-1, *chances.shape[-2:]).mean(0)
        ax.stackplot(time, chances.T, labels=map(str, range(chances.shape[1])), alpha=0.7)
        ax.set(ylim=(0, 1))
        ax.legend(ncols=chances.shape[1], loc="upper right")
        return
    variance = (part.scale_tril**2).sum(-1) if part.event_shape else part.scale**2
    shape = -1, len(time), math.prod(part.event_shape)
    means, variances = np.reshape(part.loc, shape), np.reshape(variance, shape)
    widths = ndtri(0.95) * np.sqrt(variances.mean(0) + means.var(0))
    for i, (mean, width) in enumerate(zip(means.mean(0).T, widths.T)):
        ax.plot(time, mean, color=f"C{i}", linewidth=1, label=str(i))
        ax.fill_between(time, mean - width, mean + width, color=f"C{i}", alpha=0.25, linewidth=0)
    if part.event_shape:
        ax.legend(ncols=shape[2], frameon=False)


@jax.jit
def _pit(key: PRNGKeyArray, d: AutoregressiveDistribution, x: Array) -> Array:
    """Each value's rank among draws from its conditional, with ties broken at random.

    Under the model that is exactly uniform, for any head.
    """
    rivals_key, tie_key = jax.random.split(key)
    rivals = d.conditionals(x).sample(rivals_key, (_RIVALS,))
    ties = (1 + (rivals == x).sum(0)) * jax.random.uniform(tie_key, rivals.shape[1:])
    return ((rivals < x).sum(0) + ties) / (_RIVALS + 1)


def _in_order(d: AutoregressiveDistribution, values: np.ndarray) -> np.ndarray:
    """From `(..., *event_shape)` to `(..., steps, components)`, in the order of generation."""
    steps = math.prod(position_shape(d))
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
    pit = np.asarray(_pit(as_key(key), d, as_events("x", d, x)))
    counted = np.broadcast_to(d.counted[(..., *[None] * len(d.step_shape))], pit.shape)
    pit, counted = _in_order(d, pit), _in_order(d, counted)
    axes, count = _axes(axes, 2), counted.sum()
    histogram, correlogram = axes
    margin = 1.96 * np.sqrt((_BINS - 1) / count)
    histogram.hist(pit[counted], np.linspace(0, 1, _BINS + 1), density=True, edgecolor="white")
    histogram.axhspan(max(1 - margin, 0), 1 + margin, color="grey", alpha=0.3, linewidth=0)
    histogram.set(xlabel="PIT", ylabel="density", xlim=(0, 1))

    scores = ndtri(pit.astype(float).clip(1e-6, 1 - 1e-6))
    scores = np.moveaxis(np.where(counted, scores - scores[counted].mean(), 0), -2, 0)
    lags = np.arange(1, min(len(scores), _MAX_LAG + 1))
    correlations = [(scores[lag:] * scores[:-lag]).sum() / (scores**2).sum() for lag in lags]
    correlogram.bar(lags, correlations, width=0.5)
    correlogram.axhspan(*np.array([-1.96, 1.96]) / np.sqrt(count), color="grey", alpha=0.3, lw=0)
    correlogram.set(xlabel="lag", ylabel="autocorrelation of residuals")
    return axes


def surprise(d: AutoregressiveDistribution, x: Data, *, ax: "Axes | None" = None) -> "Axes":
    """Minus each step's log probability: a line for a series, and a map for an image.

    Args:
        d: The distribution.
        x: `(..., *event_shape)` data. Events are averaged, and so are an image's channels.
        ax: Where to draw.
    """
    require_distribution("d", d)
    positions, terms = position_shape(d), np.asarray(d.step_log_probs(x))
    padding = ~np.broadcast_to(d.counted, terms.shape)
    nats = np.ma.array(-terms, mask=padding).reshape(-1, *positions).mean(0)
    label = "surprise (nats)"
    if nats.ndim == 1:
        ax = _axes(ax)
        ax.plot(nats, linewidth=1)
        ax.set(xlabel="position", ylabel=label)
    else:
        ax = _axes(ax, size=(5, 4))
        ax.figure.colorbar(ax.imshow(nats.reshape(*positions[:2], -1).mean(2)), ax=ax, label=label)
    return ax


def dependencies(report: Report, *, ax: "Axes | None" = None) -> "Axes":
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
    ax, steps = _axes(ax, size=(4.5, 4.5)), result.steps
    ax.imshow(colours[result.pattern * (1 + (steps[:, None] <= steps))])
    ticks = np.arange(0, len(steps), -(-len(steps) // 8))
    ax.set_xticks(ticks, steps[ticks])
    ax.set_yticks(ticks, steps[ticks])
    ax.set(xlabel="value at step", ylabel="output at step")
    return ax
