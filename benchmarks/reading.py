"""Reading a long frame into a `TimeSeries`, beside pandas' `pivot` of the same frame."""

import tracemalloc

import numpy as np
import pandas as pd

from ardist import TimeSeries
from benchmarks.timing import race, show, table


def row(series, steps, is_shuffled):
    rng, ids = np.random.default_rng(0), pd.Index([f"shop {i}" for i in range(series)])
    days = pd.date_range("2020", periods=steps)
    frame = pd.DataFrame({"id": ids.repeat(steps), "day": np.tile(days, series)})
    frame["y"] = rng.normal(size=len(frame))
    frame = frame.sample(frac=1, random_state=0) if is_shuffled else frame

    def read():
        return TimeSeries(frame, time="day", id="id", condition_on=7).values

    def pivot():
        return frame.pivot(index="id", columns="day", values="y").to_numpy()

    ours, theirs = race({"ardist": read, "pandas": pivot}).values()
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    name = f"{series:,} series of {steps:,} steps" + ", shuffled" * is_shuffled
    return name, show(ours), show(theirs), f"{ours / theirs:.2f}", f"{peak / 1e6:.0f} MB"


def main():
    sizes = [(1000, 1000, False), (10_000, 1000, False), (10_000, 1000, True)]
    table(["frame", "`TimeSeries`", "`pivot`", "ratio", "memory"], (row(*size) for size in sizes))
