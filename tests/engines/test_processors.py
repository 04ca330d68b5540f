"""A run's bits are the same at any width, on any number of threads, with any instruction set."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
import xarray as xr

import wqljax as wq
from benchmarks.programs import job_of
from tests.engines import running
from tests.support import random_task
from wqljax.engines import processors
from wqljax.engines.kernel import build, cpu
from wqljax.engines.recent import Recent


@wq.frozen
class Everything:
    """A user's agent with traces, a replay array, a matrix product, a sort, loops and draws."""

    def init(self, key, spec):
        q = jax.random.normal(key, (spec.num_states, spec.num_actions, 4))
        return {"q": q, "traces": jnp.zeros_like(q), "replay": jnp.zeros((50, 2)), "steps": 0}

    def act(self, key, state, observation, mask=None):
        heads = jnp.sort(state["q"][observation])
        scores = jnp.tanh(heads @ jax.nn.softmax(jax.random.normal(key, (4,))))
        return jax.random.categorical(key, 3 * jnp.sin(scores))

    def update(self, key, state, step):
        q, pair, count = state["q"], (step.observation, step.action), state["steps"] + 1
        error = step.reward + 0.9 * q[step.next_observation].max(0) - q[pair]
        traces = (0.5 * state["traces"]).at[pair].add(1)
        replay = state["replay"].at[count % 50].set(jnp.array([step.observation, step.reward]))

        def rehearse(turn, q):
            where, reward = replay[jax.random.randint(jax.random.fold_in(key, turn), (), 0, 50)]
            return q.at[where.astype(int)].add(0.01 * (reward - q.mean()))

        q = jax.lax.fori_loop(0, step.action, rehearse, q + 0.1 * count**-0.3 * error * traces)
        traces = jax.lax.cond(step.terminated, jnp.zeros_like, lambda x: x, traces)
        return {"q": q, "traces": traces, "replay": replay, "steps": count}

    def q_values(self, state):
        return state["q"].mean(-1)


AGENTS = {
    "thompson": wq.WQL(exploration="posterior", estimator="posterior"),
    "planning": wq.PlanningWQL(),
    "user": Everything(),
}


def sweep(agent, **options):
    options = {"steps": 3_000, "seeds": 37, "posteriors": True, "engine": "kernel"} | options
    return wq.sweep(agent, random_task(horizon=10), **options)


@pytest.mark.parametrize("name", AGENTS)
def test_the_same_bits_everywhere(name, monkeypatch, own_caches):
    # Else an agent whose runs diverge would never be tried in lanes.
    monkeypatch.setattr(cpu, "_MOST_DIVERGING_SHARE", 2)
    # A schedule is the same for every processor, so each program is translated only once.
    schedules, scheduled = Recent(), build.scheduled

    def scheduled_once(traced, module):
        return schedules.get(traced.key, lambda: scheduled(traced, module))

    monkeypatch.setattr(build, "scheduled", scheduled_once)
    expected = sweep(AGENTS[name])
    assert len({table.tobytes() for table in expected.q_mean.values}) == 37
    for threads, width in ((1, 1), (3, None), (5, 9)):
        monkeypatch.setattr(cpu, "cpu_threads", lambda threads=threads: threads)
        xr.testing.assert_equal(sweep(AGENTS[name], batch_width=width), expected)
    for target in running.other_processors():
        monkeypatch.setattr(cpu, "host", lambda target=target: target)
        for seeds in (37, 2):
            xr.testing.assert_equal(
                sweep(AGENTS[name], seeds=seeds), expected.isel(seed=range(seeds))
            )


@pytest.mark.backend
@pytest.mark.parametrize("name", AGENTS)
def test_a_gpu_gives_the_bits_of_the_cpu(name, monkeypatch):
    if not processors.nvidia_gpus():
        pytest.skip("needs an NVIDIA GPU")
    on_gpu = sweep(AGENTS[name])
    assert on_gpu.attrs["engine"] == "cuda-kernel"
    monkeypatch.setattr(processors, "nvidia_gpus", list)
    monkeypatch.setattr(processors, "on_cpu", lambda: True)
    xr.testing.assert_equal(on_gpu, sweep(AGENTS[name]))


@pytest.mark.parametrize(
    ("triple", "name", "vector", "fused"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", r"vmulps.*%ymm", r"vfn?m(add|sub)|%zmm"),
        (
            "aarch64-unknown-linux-gnu",
            "neoverse-n1",
            r"fmul\s+v\d+\.4s",
            r"\bfn?m(add|sub|la|ls)\b",
        ),
        ("arm64-apple-darwin", "apple-m1", r"fmul\.4s", r"\bfn?m(add|sub|la|ls)\b"),
    ],
)
def test_code_for_another_processor_has_its_vectors_and_fuses_nothing(triple, name, vector, fused):
    traced = job_of(AGENTS["thompson"], random_task()).traced.advance
    target = dataclasses.replace(running.HOST, triple=triple, name=name, features="", width=8)
    module = target.module(build.scheduled(traced, build.lowered(traced)))
    assembly = target.machine().emit_assembly(module)
    assert re.search(vector, assembly)
    assert not re.search(fused, assembly)
    assert re.search(r"ldmxcsr|msr\s+FPCR", assembly)
