"""What `fit` has been asked to do, and the steps that `estimate` and `train` share."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from .._util.compiling import quick_jit
from .._util.float64 import widened
from .history import History, Weights
from .holdout import hold_out
from .losses import Dataset
from .unconstrained import bounded_by, constrained
from .windows import cut_into_windows

DEFAULT_BATCH_SIZE = 64
_mean_loss = quick_jit(Dataset.mean_loss)


class Outcome(NamedTuple):
    weights: Weights  # the best ones that differ from their start, on their own scales
    losses: dict[str, list[float]]

    @classmethod
    def of(cls, history: History, data: Dataset, start: Weights) -> Self:
        best = {} if history.best is None else moved_weights(data, history.best, start)
        return cls(best, history.losses)


def moved_weights(data: Dataset, free: Weights, start: Weights) -> Weights:
    """Those of the unconstrained weights `free` that differ from `start`, on their own scales."""
    weights = constrained(data.d, free)
    moved = [name for name in weights if not np.array_equal(free[name], start[name])]
    # A bound may depend on a weight that has moved.
    return {name: weights[name] for name in [*moved, *bounded_by(data.d, moved, weights)]}


@dataclass(frozen=True, kw_only=True)
class Task:
    """The arguments of `fit`, once they have been read and checked."""

    key: PRNGKeyArray
    data: Dataset
    validation: Dataset | float  # the held-out data, or the share of `data` to hold out
    start: dict[str, Any]  # the weights to train, by name
    window: int | None
    batch_size: int | None
    max_epochs: int | None
    progress: bool

    def in_float64(self) -> Self:
        """Call it under `jax.enable_x64`."""
        data, validation = _in_float64(self.data), self.validation
        if isinstance(validation, Dataset):
            validation = _in_float64(validation)
        return replace(self, data=data, validation=validation, start=widened(self.start))

    def datasets(
        self, default_batch_size: float, shifts_windows: bool
    ) -> tuple[Dataset, Dataset | None]:
        """The training set and any validation set, in mini-batches."""
        size = self.batch_size or default_batch_size
        training, held_out = self._split(size)
        training = in_batches(training, size, self.window, shifts_windows)
        return training, held_out and in_batches(held_out, size, self.window)

    def _split(self, batch_size: float) -> tuple[Dataset, Dataset | None]:
        if isinstance(self.validation, Dataset):
            return self.data, self.validation
        if not self.validation:
            return self.data, None
        if (split := hold_out(self.data, self.validation, batch_size)) is None:
            warnings.warn(
                f"`data` of shape {self.data.values.shape} is too small to hold any out, so there "
                "is no early stopping to prevent overfitting. Pass `validation=0` to accept that.",
                stacklevel=5,
            )
            return self.data, None
        training, held_out, description = split
        if self.progress:
            print(
                f"It holds out {description} for early stopping. `validation=0` trains on all.",
                file=sys.stderr,
            )
        return training, held_out

    def new_history(self, held_out: Dataset | None) -> History:
        bar = tqdm(total=self.max_epochs, disable=not self.progress, desc="fit", unit="epoch")
        if held_out is None:
            return History(bar, None)
        return History(bar, lambda free: float(_mean_loss(held_out, free, self.key)))


def _in_float64(data: Dataset) -> Dataset:
    data = widened(data)
    return replace(data, d=data.d.replace(), values=jnp.asarray(data.values))


def in_batches(
    data: Dataset, size: float, window: int | None = None, shifts_windows: bool = False
) -> Dataset:
    """A `size` of infinity makes one batch of all the rows."""
    data = data if window is None else cut_into_windows(data, window, shifts_windows)
    return replace(data, batch_size=int(min(size, data.rows)))
