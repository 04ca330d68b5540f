"""A program that has nothing to do with agents, and whose answers are plain sums."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from wqljax.experiments.batching import group_settings
from wqljax.experiments.division import run_jobs
from wqljax.experiments.jobs import Job
from wqljax.experiments.pieces import open_store


@dataclasses.dataclass(frozen=True)
class Counter:
    """Its state also has the kinds of array that are awkward to store."""

    size: int = 1

    def start(self, offset, settings, seed):
        counts = jnp.full(self.size, offset + seed.astype(jnp.int32))
        return counts, jax.random.key(seed), jnp.bfloat16(0.5), jnp.zeros(0)

    def advance(self, context, settings, state, epoch, steps):
        counts = state[0] + settings["stride"]
        return (counts, *state[1:]), {"count": counts[0], "epoch": epoch}

    def finish(self, settings, state):
        counts, key, half, _ = state
        return {"last": counts[-1], "seed": jax.random.key_data(key)[1], "half": half}


def counting_job(strides, seeds, epochs, size=1):
    (group,) = group_settings([{"stride": stride} for stride in strides])
    return Job(
        program=Counter(size),
        start_context=np.int32(1_000),
        context=(),
        group=group,
        seeds=np.array(seeds),
        epochs=epochs,
        digest=lambda reports: reports,
    )


def assert_counted(arrays, strides, seeds, epochs):
    stride, seed, epoch = np.meshgrid(strides, seeds, range(epochs), indexing="ij")
    np.testing.assert_array_equal(arrays["epoch"], epoch)
    np.testing.assert_array_equal(arrays["count"], 1_000 + seed + stride * (epoch + 1))
    np.testing.assert_array_equal(arrays["last"], arrays["count"][..., -1])
    np.testing.assert_array_equal(arrays["seed"], seed[..., 0])
    assert (arrays["half"] == 0.5).all()


def count_in(folder, seeds, *, width=2, seconds=0, size=1, on_call=lambda made: None):
    """Count 6 epochs at two strides with a checkpoint, and check every number.

    Returns how many epochs this process computed. `on_call` hears that number as it grows.
    """
    made = [0]

    def digest(reports):
        made[0] += reports["count"].size
        on_call(made[0])
        return reports

    job = dataclasses.replace(counting_job([3, -1], seeds, 6, size), digest=digest)
    with open_store(folder, '{"epochs": 6}', seconds) as store:
        (arrays,) = run_jobs([(0, job)], width, store, lambda _: contextlib.nullcontext(int))
    assert_counted(arrays, [3, -1], seeds, 6)
    return made[0]
