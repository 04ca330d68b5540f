"""What a GPU or a TPU would be given lowers for it. jax.export needs no such device."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from wqljax.cli.catalogue import AGENTS
from wqljax.experiments import kernels, phases

PLATFORMS = ("cuda", "tpu")
# Markers of how arrays are split, and CUDA's random generator. All else is plain StableHLO.
PORTABLE_CALLS = re.compile(r"Sharding|SPMD\w+|xla\.sdy\.\w+|cu_threefry2x32\w*")
POSTERIOR = {"exploration": "posterior", "estimator": "posterior"}
# The command line's other names are settings of these classes.
EVERY_AGENT = {name: kind for name, kind in AGENTS.items() if isinstance(kind, type)} | {
    "pwql": AGENTS["pwql"],
    "gaussian-posterior": functools.partial(wq.WQL, **POSTERIOR),
    "particles-posterior": functools.partial(wq.WQL, family="particles", **POSTERIOR),
    "prediction": wq.WassersteinTD,
}


def assert_portable(exported):
    text = exported.mlir_module()
    assert exported.platforms == PLATFORMS
    assert not exported.ordered_effects + exported.unordered_effects
    targets = set(re.findall(r"custom_call @\"?([\w.]+)", text))
    assert not [target for target in targets if not PORTABLE_CALLS.fullmatch(target)]
    assert "xla_cpu" not in text
    # A TPU has no float64.
    assert not re.search(r"[<x]f64>", text)


def blank(like):
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).zeros(like.shape, like.dtype)


@pytest.fixture
def exports(monkeypatch):
    """Sweeps take the path of accelerators, and export each phase in place of running it."""
    spread, found = kernels._spread, []

    def lower(function, *arguments):
        found.append(jax.export.export(function, platforms=PLATFORMS)(*arguments))
        blanks = jax.tree.map(blank, function.eval_shape(*arguments))

        def stand_in(compiler_options):
            assert compiler_options is None
            return lambda *arguments: blanks

        return types.SimpleNamespace(compile=stand_in)

    def exporting(*arguments):
        return types.SimpleNamespace(lower=functools.partial(lower, spread(*arguments)))

    monkeypatch.setattr(kernels, "runs_in_turn", lambda devices: False)
    monkeypatch.setattr(kernels, "_spread", exporting)
    monkeypatch.setattr(phases, "_compile", functools.cache(phases._compile.__wrapped__))
    return found


@pytest.mark.parametrize("name", EVERY_AGENT)
def test_a_sweeps_three_phases_lower(name, exports):
    records = {"greedy_return": True, "posteriors": True}
    wq.sweep(EVERY_AGENT[name](), wq.mdps.chain(), steps=1_000, seeds=6, **records)
    _, advance, _ = exports
    assert "stablehlo.while" in advance.mlir_module()
    for phase in exports:
        assert_portable(phase)
        assert phase.nr_devices == jax.local_device_count()
        assert {output.shape[0] for output in phase.out_avals} == {6}


@pytest.mark.parametrize(
    "function",
    [kernels._as_one_kernel(jnp.sin), lambda x: jax.ffi.ffi_call("lapack_spotrf_ffi", x)(x)],
    ids=["native kernel", "lapack"],
)
def test_what_suits_only_a_cpu_is_noticed(function):
    export = jax.export.export(jax.jit(function), platforms=PLATFORMS)
    with pytest.raises(AssertionError):
        assert_portable(export(jnp.eye(2)))


def test_a_pdqn_update_lowers_with_the_devices_own_convolutions(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    agent = wq.deep.PDQN(q_max=100, torso=wq.deep.Nature(), head_features=16)
    spec = wq.deep.Spec(observation_shape=(84, 84, 4), num_actions=9, low=0, high=255)
    key, frames = jax.random.key(0), np.zeros((32, 84, 84, 4), np.uint8)
    state = jax.eval_shape(lambda key: agent.init(key, spec), key)
    actions, rewards, ends = (np.zeros(32, kind) for kind in (np.int32, np.float32, bool))
    batch = wq.deep.Batch(frames, actions, rewards, frames, ends)

    exported = jax.export.export(jax.jit(agent.update), platforms=PLATFORMS)(key, state, batch)
    assert_portable(exported)
    assert "stablehlo.convolution" in exported.mlir_module()
