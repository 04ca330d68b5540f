"""What a GPU or a TPU would be given lowers for it. That needs no such device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import wqljax as wq
from benchmarks.programs import EVERY_AGENT, job_of
from wqljax.engines.vmap import Vmapped

PLATFORMS = ("cuda", "tpu")
# Markers of how arrays are split, and CUDA's random generator. All else is plain StableHLO.
PORTABLE_CALLS = re.compile(r"Sharding|SPMD\w+|xla\.sdy\.\w+|cu_threefry2x32\w*")
# The command line's other names are settings of these agents.
NAMES = [name for name in EVERY_AGENT if isinstance(EVERY_AGENT[name], type) or "posterior" in name]
NAMES.append("pwql")


def assert_portable(text):
    targets = set(re.findall(r"custom_call @\"?([\w.]+)", text))
    assert not [target for target in targets if not PORTABLE_CALLS.fullmatch(target)]
    assert not re.search("xla_cpu|stablehlo.token", text)
    # A TPU has no float64.
    assert not re.search(r"[<x]f64>", text)


@pytest.mark.parametrize("name", NAMES)
def test_the_vmap_engines_three_phases_lower_and_its_step_loop_has_a_constant_bound(name):
    job, mesh = (
        job_of(EVERY_AGENT[name](), wq.mdps.chain(), records=True),
        Mesh(jax.local_devices(), ("runs",)),
    )
    for traced, shared in zip(job.traced, (job.start_context, job.span(0, 1), ()), strict=True):
        stage = Vmapped(traced).traced_for(mesh, shared, 6)
        assert_portable(stage.lower(lowering_platforms=PLATFORMS).as_text())
        assert {output.shape[0] for output in stage.out_info} == {6}
        assert ("length=1000" in str(stage.jaxpr)) == (traced is job.traced.advance)


@pytest.mark.parametrize("target", ["lapack_spotrf_ffi", "xla_ffi_python_cpu_callback"])
def test_what_suits_only_a_cpu_is_noticed(target):
    stage = jax.jit(lambda x: jax.ffi.ffi_call(target, x)(x)).trace(jnp.eye(2))
    with pytest.raises(AssertionError):
        assert_portable(stage.lower(lowering_platforms=PLATFORMS).as_text())


def test_a_pdqn_update_lowers_with_the_devices_own_convolutions(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    agent = wq.deep.PDQN(q_max=100, torso=wq.deep.Nature(), head_features=16)
    spec = wq.deep.Spec(observation_shape=(84, 84, 4), num_actions=9, low=0, high=255)
    key, frames = jax.random.key(0), np.zeros((32, 84, 84, 4), np.uint8)
    state = jax.eval_shape(lambda key: agent.init(key, spec), key)
    actions, rewards, ends = (np.zeros(32, kind) for kind in (np.int32, np.float32, bool))
    batch = wq.deep.Batch(frames, actions, rewards, frames, ends)

    exported = jax.export.export(jax.jit(agent.update), platforms=PLATFORMS)(key, state, batch)
    assert_portable(exported.mlir_module())
    assert "stablehlo.convolution" in exported.mlir_module()
