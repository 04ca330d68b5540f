import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from wqljax.tabular.predraw import loop_with_predraws

KEYS = jax.random.split(jax.random.key(0), 6)


def key_only_draws(key, total):
    first, second = jax.random.split(key)
    return total * 0.5 + jax.random.normal(first) * jax.random.uniform(second, (3,))


def draws_that_need_the_carry(key, total):
    return total + jax.random.categorical(jax.random.fold_in(key, total.argmax()), total)


def a_large_draw(key, total):
    return total + jax.random.uniform(key, (100, 3)).max(axis=0)


def a_draw_in_a_branch(key, total):
    return jax.lax.cond(total[0] < 3, lambda: total + jax.random.uniform(key), lambda: total * 0)


def a_draw_as_the_result(key, total):
    return jax.random.uniform(key, (3,))


def draws_of_other_kinds(key, total):
    keys, other = jax.random.split(key, (2, 3)), jax.random.key(jax.random.bits(key), impl="rbg")
    drawn = jax.vmap(jax.random.uniform)(keys[1]) + jax.random.randint(keys[0, 2], (2, 3), 0, 9)[1]
    narrow = jax.random.bits(keys[0, 0], (3,), jnp.uint8)
    return total + drawn + narrow + jax.random.key_data(other)[0] % 7


def no_draw(key, total):
    return total + np.arange(3.0)


@pytest.mark.parametrize(
    "step",
    [
        key_only_draws,
        draws_that_need_the_carry,
        a_large_draw,
        a_draw_in_a_branch,
        a_draw_as_the_result,
        draws_of_other_kinds,
        no_draw,
    ],
)
def test_drawing_ahead_changes_no_value(step):
    expected = first = jnp.array([1.0, 2.0, 3.0])
    for key in KEYS[:5]:
        expected = jax.jit(step)(key, expected)
    looped = jax.jit(lambda: loop_with_predraws(step, KEYS, first, 5))()
    np.testing.assert_allclose(looped, expected, rtol=1e-6)


def test_key_only_draws_leave_the_loop():
    traced = jax.make_jaxpr(lambda: loop_with_predraws(key_only_draws, KEYS, jnp.ones(3), 5))()
    for work in ("random_bits", "= xor", "erf_inv"):
        assert work not in str(traced.eqns[-1].params)
    assert "erf_inv" in str(traced)


def test_an_agents_draws_and_its_work_on_settings_leave_the_loop():
    def act_repeatedly(agent, state):
        def step(key, action):
            return agent.act(key, state, action) + jnp.cos(agent.delta).astype(int)

        return loop_with_predraws(step, KEYS, jnp.int32(0), jnp.int32(5))

    agent = wq.WQL(exploration="posterior")
    traced = jax.make_jaxpr(act_repeatedly)(agent, agent.init(KEYS[0], wq.mdps.chain().spec))
    (loop,) = (str(eqn.params) for eqn in traced.eqns if eqn.primitive.name == "while")
    for work in ("= erf_inv", "= cos"):
        assert work in str(traced)
        assert work not in loop
