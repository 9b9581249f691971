"""A PixelCNN of scikit-learn's 8 x 8 digits, sampled at several temperatures and top-p values."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.naive_bayes import CategoricalNB
from sklearn.svm import SVC

import ardist
from ardist import AutoregressiveDistribution, heads, networks

LEVELS, key = 17, jax.random.key(0)
digits = load_digits()
shuffled = np.random.default_rng(0).permutation(len(digits.images))
images, labels = digits.images[shuffled].astype(int), np.eye(10)[digits.target[shuffled]]

# A convolution does not know where it is, so each pixel is told its line and column.
places = np.hstack([np.eye(8)[index] for index in np.divmod(np.arange(64), 8)])
sizes = {"vocab_size": LEVELS, "covariate_size": 16, "context_size": 10}
network = networks.PixelCNN((8, 8), LEVELS, width=24, depth=3, **sizes, key=key)
d = AutoregressiveDistribution(
    network, heads.Categorical(LEVELS), (8, 8), covariates=places, context=labels[200:]
)
validation = d.replace(context=labels[:200]), images[:200]
d, history = ardist.fit(key, d, images[200:], validation=validation, patience=8)
bits = min(history["validation"]) / 64 / np.log(2)

d = d.replace(context=np.eye(10))
rows = {"data": images[labels.argmax(0)]}
rows |= {f"temperature {t}": d.sample(key, temperature=t) for t in (0, 0.5, 1, 1.5)}
rows |= {f"top-p {p}": d.sample(key, top_p=p) for p in (0.5, 0.9)}
figure, axes = plt.subplots(len(rows), figsize=(7, 4.4), layout="constrained")
for ax, (name, row) in zip(axes, rows.items()):
    ax.imshow(np.hstack(np.pad(row, [(0, 0), (0, 0), (1, 1)])), cmap="gray_r", vmax=LEVELS - 1)
    ax.set_ylabel(name, rotation=0, ha="right", va="center")
    ax.set(xticks=[], yticks=[], frame_on=False)
figure.savefig("digits.png", dpi=100)

# The references are a model of independent pixels for each digit, and a classifier of real digits.
pixels, classes = images.reshape(-1, 64), labels.argmax(1)
independent = CategoricalNB(alpha=0.3, min_categories=LEVELS).fit(pixels[200:], classes[200:])
log_probs = np.array(independent.feature_log_prob_)[range(64), classes[:200, None], pixels[:200]]
independent_bits = -log_probs.mean() / np.log(2)
print(f"A validation pixel takes {bits:.2f} bits, or {independent_bits:.2f} if independent.")
assert bits < independent_bits - 0.1
draws = d.sample(key, (20,), temperature=0.5).reshape(-1, 64)
share = SVC().fit(pixels, classes).score(draws, np.tile(range(10), 20))
print(f"The classifier reads {share:.0%} of the draws as the digit that was asked for.")
assert share > 0.9
