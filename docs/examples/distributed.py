"""Trains one network on rows that are split over processes. Start it once per process:

python docs/examples/distributed.py COORDINATOR_HOST:PORT PROCESSES INDEX
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks

address, processes, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)

TRAIN, HELD_OUT, STEPS = np.arange(512), np.arange(512, 640), 16


def read_series(number):
    """Stands in for a file on this machine's disk."""
    return np.random.default_rng(number).normal(size=STEPS).cumsum() / 4


def read_together(numbers):
    """Each process reads its own share of the series."""
    share = np.stack([read_series(number) for number in np.split(numbers, processes)[index]])
    mesh = jax.make_mesh((jax.device_count(),), ("series",))
    sharding = NamedSharding(mesh, PartitionSpec("series"))
    return jax.make_array_from_process_local_data(sharding, share)


# Every process builds the same weights from the same key.
key = jax.random.key(0)
d = AutoregressiveDistribution(networks.GRU(2, width=16, key=key), heads.Gaussian(), STEPS)
data, validation = read_together(TRAIN), read_together(HELD_OUT)
fitted, history = ardist.fit(key, d, data, validation=validation, progress=index == 0)
loss, rows = min(history["validation"]), sum(len(shard.data) for shard in data.addressable_shards)
print(f"Process {index} holds {rows} of {len(data)} series; loss {loss:.5f}")

# The reference is the loss of the true model, whose steps are normal with an sd of 1 / 4.
steps = np.diff([read_series(number) for number in HELD_OUT], prepend=0)
assert abs(loss + stats.norm.logpdf(steps, 0, 1 / 4).sum(1).mean()) < 0.2
