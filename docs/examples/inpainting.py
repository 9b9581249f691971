"""One AnyOrder network completes 8 x 8 digits that it has not seen, whichever pixels are hidden."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.impute import KNNImputer

import ardist
from ardist import AutoregressiveDistribution, heads, networks

LEVELS, key, rng = 17, jax.random.key(0), np.random.default_rng(0)
digits = load_digits()
shown = [np.flatnonzero(digits.target == digit)[20] for digit in range(10)]
images, train = digits.images[shown], np.delete(digits.images, shown, 0)

network = networks.AnyOrder(64, LEVELS, width=64, depth=2, key=key)
network = networks.Transformed(network, lambda pixel: pixel / 8 - 1)
d, _ = ardist.fit(
    key, AutoregressiveDistribution(network, heads.Categorical(LEVELS), (8, 8)), train
)

line, column = np.indices((8, 8))
masks = [line < 4, column < 4, (line < 2) | (line > 4), line >= 4, rng.random((8, 8)) < 0.4]
observed = np.array(masks * 2)  # Each image has its own.
draws = d.tempered(0.7).impute(key, images, observed, 100).draws

rows = {"truth": images, "given": np.where(observed, images, np.nan)}
rows |= {f"draw {i + 1}": draws[i] for i in range(2)} | {"mean": draws.mean(0)}
greys = plt.get_cmap("gray_r").with_extremes(bad="#f4c7a1")
figure, axes = plt.subplots(len(rows), figsize=(7, 3.2), layout="constrained")
for ax, (name, row) in zip(axes, rows.items()):
    ax.imshow(np.hstack(np.pad(row, [(0, 0), (0, 0), (1, 1)])), cmap=greys, vmax=LEVELS - 1)
    ax.set_ylabel(name, rotation=0, ha="right", va="center")
    ax.set(xticks=[], yticks=[], frame_on=False)
figure.savefig("inpainting.png", dpi=100)

# The reference is scikit-learn's imputation from the five nearest training images.
by_neighbours = KNNImputer().fit(train.reshape(-1, 64)).transform(rows["given"].reshape(-1, 64))
error, their_error = (
    np.sqrt(np.mean((filled.reshape(images.shape) - images)[~observed] ** 2))
    for filled in (draws.mean(0), by_neighbours)
)
print(f"The hidden pixels have an RMSE of {error:.2f}, and {their_error:.2f} by their neighbours.")
assert error < 1.15 * their_error
assert (draws[:, observed] == images[observed]).all()
