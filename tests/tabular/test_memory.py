import jax.numpy as jnp
import pytest

import wqljax as wq
from tests.support import run_python
from wqljax.experiments import resources
from wqljax.mdps import scoring

pytestmark = pytest.mark.usefixtures("quick_kernels")


@wq.frozen
class Bulky(wq.QLearning):
    """Q-learning, beside a million floats."""

    def init(self, key, spec):
        return super().init(key, spec), jnp.zeros(10**6)

    def act(self, key, state, observation, mask=None):
        return super().act(key, state[0], observation, mask)

    def update(self, key, state, transition):
        return super().update(key, state[0], transition), state[1]

    def q_values(self, state):
        return super().q_values(state[0])


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        # Two copies of 16 bytes an epoch.
        (wq.WQL(), {"seeds": 10**5, "steps": 10**5}, r"100,000 runs .* about 320\.0 MB"),
        # And of 10 pairs' 10,000 particles and weights.
        (
            wq.WQL(family="particles", num_particles=10**4),
            {"seeds": 100, "posteriors": True},
            r"results of 100 runs .* about 160\.0 MB",
        ),
        (
            Bulky(),
            {"seeds": 8, "batch_width": 4},
            r"keeps 4\.0 MB .* 8 run\(s\) at once .* Lower batch",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_solving(agent, options, message, monkeypatch):
    monkeypatch.setattr(resources, "free_host_memory", lambda: 10**8)
    monkeypatch.delattr(scoring, "optimal_solution")
    with pytest.raises(MemoryError, match=message) as refusal:
        wq.sweep(agent, wq.mdps.chain(), **{"steps": 1_000} | options)
    assert "100.0 MB is free" in str(refusal.value)


def test_batches_shrink_to_the_free_memory(monkeypatch):
    # Five copies of 4 MB for each run, on two devices.
    monkeypatch.setattr(resources, "free_host_memory", lambda: 10**8)
    assert wq.sweep(Bulky(), wq.mdps.chain(), steps=1_000, seeds=12).batch_width == 2


def test_a_plain_sweep_needs_none_of_the_libraries_that_a_bare_machine_lacks():
    lacking = ("psutil", "filelock", "gymnax", "gymnasium", "envpool", "tyro", "h5netcdf", "orbax")
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({lacking})); import wqljax as wq;"
        "print(wq.sweep(wq.QLearning(), wq.mdps.chain(), steps=1_000).episodes.item())"
    )
    assert run_python("-c", script) == "10\n"
