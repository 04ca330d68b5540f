"""The contract suite for tabular agents, ours and yours."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wqljax.experiments.batching import group_settings
from wqljax.experiments.runner import fixed_numerics
from wqljax.mdps.model import FiniteMDP
from wqljax.tabular.protocol import Agent, Transition, check_protocol, check_shapes
from wqljax.tabular.sweep import sweep

__all__ = ["check_agent"]

_STEPS = 200
_DRAWS = 64


def check_agent(agent: Agent, mdp: FiniteMDP | None = None) -> None:
    """Raise AssertionError, naming the rule, if `agent` breaks the agent protocol.

    It checks the contract, not how well the agent learns. Pass `mdp` if the agent's settings fit
    only one task, as a prior for each pair does.

    >>> import wqljax as wq
    >>> wq.testing.check_agent(wq.WQL())
    """
    mdp = _probe_task() if mdp is None else mdp
    with _rule("an agent has init, act, update and q_values"):
        check_protocol(agent)
    if hasattr(agent, "validate"):
        with _rule("the agent's settings fit the task; pass mdp= to check it on another"):
            agent.validate(mdp.spec)
    with fixed_numerics():
        with _rule("the methods trace, with the right shapes"):
            check_shapes(group_settings([agent])[0], mdp.spec)
        with _rule("the methods are pure: they change no argument, and equal calls agree"):
            fresh, trained = _check_purity(agent, mdp)
        with _rule("act picks an action that exists and is on offer"):
            for state in (fresh, trained):
                _check_actions(agent, state, mdp)
        with _rule("q_values are finite"):
            for state in (fresh, trained):
                _expect(np.isfinite(agent.q_values(state)).all(), "some are NaN or infinite")
        with _rule("update does not bootstrap from a terminal state"):
            ended = _looks_ahead(agent, trained, mdp, terminated=True)
            _expect(not ended, "the value depends on the next state")
        with _rule("update bootstraps through a time limit, if it does through other steps"):
            cut = _looks_ahead(agent, trained, mdp, terminated=False, truncated=True)
            going = _looks_ahead(agent, trained, mdp, terminated=False)
            _expect(cut or not going, "it treats truncated as terminated")
    with _rule("the agent runs in a sweep, and repeats there"):
        first, second = (sweep(agent, mdp, steps=_STEPS, epoch_steps=50, seeds=2) for _ in range(2))
        _expect(first.equals(second), "the same sweep gave two results")


@contextlib.contextmanager
def _rule(rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"broken rule: {rule}. {error}") from error


def _expect(holds: Any, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def _probe_task() -> FiniteMDP:
    """Rewards of both signs, a terminal state, a time limit, and more states than actions."""
    random = np.random.default_rng(0)
    return FiniteMDP.from_arrays(
        random.dirichlet(np.ones(5), (5, 3)),
        random.uniform(-1, 1, (5, 3)),
        terminal=np.arange(5) == 4,
        discount=0.9,
        horizon=10,
    )


def _transition(agent: Agent, *fields: Any, terminated: Any, truncated: Any = False) -> Transition:
    kinds = (jnp.int32, jnp.int32, jnp.float32, jnp.int32, jnp.bool, jnp.bool)
    values = zip((*fields, terminated, truncated), kinds, strict=True)
    step = Transition(*(jnp.asarray(value, kind) for value, kind in values))
    return step._replace(next_action=jnp.int32(0)) if getattr(agent, "on_policy", False) else step


def _snapshot(tree: Any) -> list[bytes]:
    def raw(leaf: Any) -> Any:
        is_key = jax.dtypes.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return [np.asarray(raw(leaf)).tobytes() for leaf in jax.tree.leaves(tree)]


def _check_purity(agent: Agent, mdp: FiniteMDP) -> tuple[Any, Any]:
    """Feed the agent random outcomes of the task. Returns its first and last states."""
    keys, outcomes = jax.random.split(jax.random.key(0), _STEPS), mdp._outcomes
    picks = np.random.default_rng(0).integers(len(outcomes.state), size=_STEPS)
    fresh = state = agent.init(keys[0], mdp.spec)
    _expect(_snapshot(fresh) == _snapshot(agent.init(keys[0], mdp.spec)), "init is not")
    compiled_update = jax.jit(lambda *arguments: agent.update(*arguments))

    for count, (key, pick) in enumerate(zip(keys, picks, strict=True)):
        start, action, reached, _, reward, ends = (column[pick] for column in outcomes)
        cut = count % 10 == 9 and not ends
        step = _transition(agent, start, action, reward, reached, terminated=ends, truncated=cut)
        # Compiling freezes outside randomness, so only plain calls show it.
        if count % 25 == 0:
            before = _snapshot(state)
            updates = [_snapshot(agent.update(key, state, step)) for _ in range(2)]
            _expect(updates[0] == updates[1] and _snapshot(state) == before, "update is not")
            actions = {int(agent.act(key, state, step.observation)) for _ in range(4)}
            _expect(len(actions) == 1 and _snapshot(state) == before, "act is not")
        state = compiled_update(key, state, step)
    return fresh, state


def _check_actions(agent: Agent, state: Any, mdp: FiniteMDP) -> None:
    random = np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(1), _DRAWS)
    observations = random.integers(mdp.num_states, size=_DRAWS, dtype=np.int32)
    masks = random.random((_DRAWS, mdp.num_actions)) < 0.3
    masks[np.arange(_DRAWS), random.integers(mdp.num_actions, size=_DRAWS)] = True

    free = jax.vmap(lambda key, at: agent.act(key, state, at))(keys, observations)
    masked = jax.vmap(lambda key, at, mask: agent.act(key, state, at, mask=mask))(
        keys, observations, jnp.asarray(masks)
    )
    _expect(np.isin([free, masked], range(mdp.num_actions)).all(), "it picked one out of range")
    _expect(masks[np.arange(_DRAWS), masked].all(), "it ignored the mask")


def _looks_ahead(agent: Agent, state: Any, mdp: FiniteMDP, **flags: bool) -> bool:
    """Whether the state that a step lands in makes a difference to the pair's new value."""
    key, reward = jax.random.key(2), mdp.spec.reward_range[1]
    steps = [
        _transition(agent, 0, 0, reward, reached, **flags)
        for reached in range(min(mdp.num_states, 5))
    ]
    values = [agent.q_values(agent.update(key, state, step))[0, 0] for step in steps]
    return not np.allclose(values, values[0], rtol=1e-4)
