"""The losses of a fit so far, and its best weights."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Self

from jaxtyping import Array
from tqdm.auto import tqdm

Weights = dict[str, Array]


class History:
    """As a context manager, it closes its progress bar, and turns Ctrl-C into a warning.

    `validate` gives the validation loss of some weights, where `record` is not told it.
    """

    def __init__(self, bar: tqdm, validate: Callable[[Weights], float] | None) -> None:
        self.bar, self.validate = bar, validate
        self.losses: dict[str, list[float]] = {"train": [], "validation": []}
        self.best: Weights | None = None
        self.best_loss, self.epochs_since_best = math.inf, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.bar.close()
        if is_interrupted := isinstance(error, KeyboardInterrupt):
            self.warn(f"Training was interrupted after {len(self)} epochs")
        return is_interrupted

    def __len__(self) -> int:
        return len(self.losses["train"])

    def record(self, weights: Weights, train: float, validation: float | None = None) -> None:
        """Records one epoch."""
        if validation is None and self.validate is not None:
            validation = self.validate(weights)
        losses = {"train": train} | ({} if validation is None else {"validation": validation})
        for name, loss in losses.items():
            self.losses[name].append(float(loss))
        self.bar.update()
        self.bar.set_postfix(losses, refresh=False)
        self.epochs_since_best += 1
        if math.isfinite(train):
            self.keep_if_best(weights, losses.get("validation", train))

    def keep_if_best(self, weights: Weights, loss: float) -> None:
        if loss < self.best_loss and math.isfinite(loss):
            self.best, self.best_loss, self.epochs_since_best = weights, loss, 0

    def warn(self, what: str) -> None:
        warnings.warn(f"{what}. `fit` returns the best weights so far.", stacklevel=5)
