"""Filling the holes of a table, beside scikit-learn's imputers.

A fifth of the cells is removed at random, and every method sees only the rest.
"""

import time

import jax
import numpy as np
from numpyro.distributions.transforms import AffineTransform
from sklearn import datasets
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import show, table

KEY, MISSING = jax.random.key(0), 0.2


def ours(x, is_pixels):
    size = x.shape[1]
    head = heads.Categorical(17) if is_pixels else heads.StudentT(8.0)
    transform = None if is_pixels else AffineTransform(np.nanmean(x, 0), np.nanstd(x, 0))
    network = networks.AnyOrder(size, head.num_params, width=64, depth=2, key=KEY)
    network = networks.Transformed(network, lambda pixel: pixel / 8 - 1) if is_pixels else network
    d = AutoregressiveDistribution(network, head, size, transform=transform)
    d, _ = ardist.fit(KEY, d, x, progress=False)
    found = d.replace(observed=~np.isnan(x)).conditionals(x)
    return np.asarray(found.probs @ np.arange(17) if is_pixels else found.mean)


def measure(name):
    """Errors are in standard deviations of each column, or for the digits in grey levels."""
    truth, is_pixels = getattr(datasets, f"load_{name}")().data, name == "digits"
    holes = np.random.default_rng(0).random(truth.shape) < MISSING
    x = np.where(holes, np.nan, truth)
    mean, sd = (0, 1) if is_pixels else (np.nanmean(x, 0), np.nanstd(x, 0))
    start = time.perf_counter()
    filled, seconds = [ours(x, is_pixels)], time.perf_counter() - start
    for imputer in IterativeImputer(max_iter=30, random_state=0), KNNImputer(), SimpleImputer():
        filled.append(mean + sd * imputer.fit_transform((x - mean) / sd))
    errors = (np.sqrt((((found - truth) / sd)[holes] ** 2).mean()) for found in filled)
    return name, "{:,} by {}".format(*x.shape), *(f"{error:.3f}" for error in errors), show(seconds)


def main():
    header = "`AnyOrder`", "`IterativeImputer`", "`KNNImputer`", "column means", "`AnyOrder`'s time"
    table(("data", "size", *header), map(measure, ("breast_cancer", "wine", "digits")))
