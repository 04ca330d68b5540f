"""Compiled code is reused where it can be, and never when the program has changed."""

import hashlib
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks.programs import EVERY_AGENT, job_of
from tests.engines import running
from tests.tabular.test_user_agents import BANDIT
from wqljax.engines import tracing
from wqljax.engines.kernel import cache
from wqljax.pytrees import entry, with_entry
from wqljax.tabular.agents import base as wtd_agent

X = np.arange(19, dtype=np.float32)


def doubled():
    found = running.by_kernel(running.traced(lambda x: 2 * x, (X,)), (X,))
    np.testing.assert_array_equal(found, 2 * X)


def entries():
    return sorted(cache.folder().iterdir())


def test_a_new_process_finds_the_code_on_disk(own_caches, compilations):
    doubled()
    own_caches()
    doubled()
    assert (len(compilations), len(entries())) == (1, 1)
    assert cache.folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:-1],
        lambda x: x[:500] + bytes([x[500] ^ 1]) + x[501:],
        lambda x: bytes(len(x)),
    ],
    ids=["empty", "cut", "flipped", "zeros"],
)
def test_a_damaged_entry_is_made_again(damage, own_caches, compilations):
    doubled()
    (file,) = entries()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    own_caches()
    doubled()
    assert len(compilations) == 2
    assert file.read_bytes() == whole


def test_an_entry_under_anothers_name_is_not_used(own_caches):
    cache.cached("a", lambda: b"first")
    entries()[0].rename(cache.folder() / "b.kernel")
    assert cache.cached("b", lambda: b"second") == b"second"


def test_the_entries_that_were_used_longest_ago_go_first(own_caches, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * (1_000 + 32))
    for age, name in enumerate("abc"):
        cache.cached(name, lambda: bytes(1_000))
        os.utime(cache.folder() / f"{name}.kernel", (age, age))
    own, left_by_a_kill = cache.folder() / "notes.txt", cache.folder() / ".z.kernel.0123abcd"
    for file in (own, left_by_a_kill):
        file.touch()
        os.utime(file, (0, 0))
    cache.cached("a", pytest.fail)
    cache.cached("d", lambda: bytes(1_000))
    assert [file.name for file in entries()] == ["a.kernel", "c.kernel", "d.kernel", "notes.txt"]


def test_writers_at_once_never_show_half_an_entry(own_caches, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 300_000)

    def content(number):
        return hashlib.sha256(bytes([number % 5])).digest() * 4_000

    def use(number):
        return cache.cached(str(number % 5), lambda: content(number)) == content(number)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(200)))
    assert all(file.stat().st_size == 128_032 for file in entries())


def test_a_folder_that_cannot_be_written_costs_one_warning(own_caches):
    cache.folder().touch()
    cache._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="cannot be kept on disk .* WQLJAX_CACHE_DIR") as said:
        found = [cache.cached(name, name.encode) for name in "ab"]
    assert (found, len(said)) == ([b"a", b"b"], 1)


def test_no_length_and_no_number_of_seeds_compiles_anything_new(own_caches, compilations):
    wq.sweep(wq.WQL(), wq.mdps.chain(), steps=100, epoch_steps=100)
    assert len(compilations) == 3
    for steps, epoch_steps, seeds in (
        (9_000, 100, 1),
        (21, 7, 2),
        (100, 100, 50),
        (100, 50, 1_500),
    ):
        wq.sweep(
            wq.WQL(delta=0.3), wq.mdps.chain(), steps=steps, epoch_steps=epoch_steps, seeds=seeds
        )
    assert len(compilations) == 3


def test_tasks_of_other_sizes_share_the_step_loop_and_its_numbers(own_caches, compilations):
    def sweep(states):
        return wq.sweep(wq.WQL(), wq.mdps.garnet(states), steps=2_000, seeds=20, posteriors=True)

    shared = [sweep(states) for states in (40, 20, 90)]
    assert sum(bool(traced.donated) for traced in compilations) == 1
    for results, states in zip(shared[1:], (20, 90), strict=True):
        own_caches()
        xr.testing.assert_equal(results, sweep(states))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: entry(x, i),
        lambda x, i: x[i],
        lambda x, i: x.at[jnp.stack([i, i])].get(mode="fill"),
        lambda x, i: entry(x, i) + len(x),
        lambda x, i: (with_entry(x, x[0] * 0, i), x),
        lambda x, i: (x, x),
    ],
)
def test_a_kernel_serves_another_length_only_if_it_is_right_for_it(function):
    for length in (50, 20, 70, 3):
        running.assert_as_xla(function, running.whole_floats(0, length, 2), running.indices(0, 70))


AGENT = """
import jax, jax.numpy as jnp, numpy as np
ARM = 0
ARMS = np.zeros(200, int)
CONFIG = dict(arm=0)

def arm():
    return jnp.int32(ARM)

def configured(*unused):
    return jnp.int32(CONFIG["arm"])

def turn(carry, unused):
    return configured(), None

jitted_arm, kept_arm = jax.jit(arm), jax.checkpoint(configured)

class Fixed:
    def init(self, key, spec):
        return jnp.zeros((1, 3))
    def act(self, key, state, observation, mask=None):
        return {}
    def update(self, key, state, transition):
        return state
    def q_values(self, state):
        return state

fixed = __import__("wqljax").frozen(Fixed)()
"""


@pytest.mark.parametrize("engine", ["kernel", "vmap"])
@pytest.mark.parametrize(
    "action",
    [
        "arm()",
        "jitted_arm()",
        "kept_arm()",
        "jax.lax.cond(observation == 0, configured, configured)",
        "jax.lax.fori_loop(0, observation + 1, configured, observation)",
        "jax.lax.scan(turn, observation, length=2)[0]",
        "jnp.asarray(ARMS)[observation]",
    ],
)
@pytest.mark.usefixtures("quick_kernels")
def test_an_edited_constant_never_runs_stale_code(action, engine, tmp_path, monkeypatch):
    (tmp_path / "notebook.py").write_text(AGENT.format(action))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "notebook", raising=False)
    notebook = importlib.import_module("notebook")
    for arm, regret in ((0, 3), (1, 2), (0, 3)):
        notebook.ARM, notebook.ARMS = arm, np.full(200, arm)
        notebook.CONFIG["arm"] = arm
        results = wq.sweep(notebook.fixed, BANDIT, steps=10, epoch_steps=10, engine=engine)
        assert results.regret.item() == 10 * regret


def test_nor_does_an_edited_built_in_agent(monkeypatch):
    def values():
        results = wq.sweep(
            wq.WQL(q_min=0, q_max=20), BANDIT, steps=50, epoch_steps=50, posteriors=True
        )
        return results.q_mean.values.ravel().tolist()

    assert values() == pytest.approx([1, 2, 4], abs=1e-4)
    monkeypatch.setattr(wtd_agent, "step_size_at", lambda *_: 0.0)
    assert values() == [10, 10, 10]


@pytest.mark.parametrize(
    "functions",
    [
        [lambda x: x * 0.0, lambda x: x * -0.0],
        [lambda x: x - 1, lambda x: 1 - x],
        [lambda x: (x, -x), lambda x: (-x, x)],
        [lambda x: x.astype("int32"), lambda x: x.astype("uint32")],
        [lambda x, k=k: x + jnp.asarray(np.arange(5_000.0) == k) for k in (2_500, 2_501)],
        [lambda x, k=k: jax.nn.leaky_relu(x, k) for k in (0.1, 0.2)],
    ],
)
def test_programs_that_differ_a_little_have_different_keys(functions):
    first, again, second = (running.traced(functions[k], (X,)).key for k in (0, 0, 1))
    assert first == again
    assert first != second


@pytest.mark.parametrize("name", EVERY_AGENT)
def test_a_built_in_agent_is_traced_only_once_in_a_sweep(name, monkeypatch):
    scopes, trace = [], tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *given: scopes.append(given[-1]) or trace(*given))
    assert job_of(EVERY_AGENT[name](), wq.mdps.chain()).traced
    assert scopes == [None] * 3
