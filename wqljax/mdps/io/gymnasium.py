"""Read a Gymnasium environment that lists its transitions in `P`, as the toy-text ones do."""

import contextlib
import difflib
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from wqljax.checks import check_flags
from wqljax.mdps.dynamics import Dynamics, Outcomes, build_dynamics

# These wrappers change neither the transitions nor the rewards.
_TRANSPARENT_WRAPPERS = (
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)


def read_gymnasium(env: Any, options: dict[str, Any]) -> tuple[Dynamics, str, int | None]:
    """The dynamics of an environment or an id, its name, and its time limit if it has one.

    `options` go to `gymnasium.make`.
    """
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("this task needs Gymnasium: pip install gymnasium") from error
    with contextlib.ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(_make(gymnasium, env, options))
            check_flags(type(env.unwrapped).__init__, options)
        elif not isinstance(env, gymnasium.Env):
            raise TypeError(
                "expected one Gymnasium environment, or an id like 'FrozenLake-v1'; "
                f"got a {type(env).__name__}"
            )
        elif options:
            raise TypeError(
                f"{', '.join(options)} would go to gymnasium.make, but this environment is made "
                "already; pass its id in its place"
            )
        base = env.unwrapped
        label = base.spec.id if base.spec else type(base).__name__
        shape = _table_shape(gymnasium, base, label)
        time_limit = _time_limit(gymnasium, env, label)
        _check_follows_table(base, label)
        outcomes, initial = _outcomes(base.P, shape, label), _start_distribution(base, label)

    available = np.zeros(shape, bool)
    available[outcomes.state, outcomes.action] = True
    terminal = _terminal_states(outcomes, shape[0])
    dynamics = build_dynamics(
        outcomes, shape, initial=initial, terminal=terminal, available=available
    )
    return dynamics, label, time_limit


def _make(gymnasium: Any, env_id: str, options: dict[str, Any]) -> Any:
    # In "module:Name-v0", the module registers the id when `make` imports it.
    if ":" not in env_id and env_id not in gymnasium.registry:
        raise ValueError(_unknown_id(gymnasium, env_id))
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ImportError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"Gymnasium could not make {env_id}. {cause}") from error


def _unknown_id(gymnasium: Any, env_id: str) -> str:
    by_age = sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0)
    newest = {_unversioned(spec.id): spec.id for spec in by_age}
    nearest = difflib.get_close_matches(_unversioned(env_id), newest, n=1)
    hint = f"; did you mean {newest[nearest[0]]!r}?" if nearest else ""
    return f"Gymnasium {gymnasium.__version__} has no environment {env_id!r}{hint}"


def _unversioned(env_id: str) -> str:
    return env_id.lower().rsplit("-v", 1)[0]


def _table_shape(gymnasium: Any, base: Any, label: str) -> tuple[int, int]:
    if getattr(base, "P", None) is None:
        raise ValueError(
            f"{label} has no table of transitions, P, to read a finite task from; "
            "FrozenLake, CliffWalking and Taxi have one"
        )
    sizes = []
    for kind in ("observation_space", "action_space"):
        space = getattr(base, kind, None)
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(f"the {kind} of {label} must be Discrete, from 0; got {space}")
        sizes.append(int(space.n))
    return sizes[0], sizes[1]


def _time_limit(gymnasium: Any, env: Any, label: str) -> int | None:
    """The shortest of the wrappers' time limits. Raises if a wrapper may change the dynamics."""
    transparent = [getattr(gymnasium.wrappers, name) for name in _TRANSPARENT_WRAPPERS]
    transparent.append(gymnasium.Wrapper)
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        kind = type(env)
        if not any(_shares_step_and_reset(kind, other) for other in transparent):
            raise ValueError(
                f"{label} is wrapped in {kind.__name__}, which may change what its table P says. "
                "To read the table as it is, pass env.unwrapped and a horizon"
            )
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            # `env.spec` lacks the limit if the environment did not come from `make`.
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def _shares_step_and_reset(kind: Any, other: Any) -> bool:
    return kind.step is other.step and kind.reset is other.reset


def _check_follows_table(base: Any, label: str) -> None:
    """Raise or warn if stepping the environment may do something that `P` does not list."""
    if getattr(base, "fickle_passenger", False):
        raise ValueError(
            f"the table P of {label} leaves out the fickle passenger's change of mind; "
            "use fickle_passenger=False"
        )
    for parent in type(base).__mro__:
        is_built_in = parent.__module__.startswith("gymnasium.envs.")
        if is_built_in and not _shares_step_and_reset(type(base), parent):
            warnings.warn(
                f"{type(base).__name__} overrides step or reset. The task follows its table P and "
                "initial_state_distrib, and lacks whatever those methods add",
                stacklevel=4,
            )


def _start_distribution(base: Any, label: str) -> Any:
    # `isd` is the name in environments that were written for the older Gym.
    for attribute in ("initial_state_distrib", "isd"):
        if hasattr(base, attribute):
            return getattr(base, attribute)
    raise ValueError(
        f"{label} does not say where episodes start; give it an initial_state_distrib, "
        "with a probability for each state"
    )


def _outcomes(table: Any, shape: tuple[int, int], label: str) -> Outcomes:
    """The outcomes in `P`. Two with the same next state stay separate, as rewards may differ."""
    rows = []
    for state, action in np.ndindex(shape):
        try:
            listed = _lookup(_lookup(table, state), action)
            for probability, next_state, reward, terminates in listed:
                numbers = operator.index(next_state), float(probability), float(reward)
                rows.append((state, action, *numbers, bool(terminates)))
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"P[{state}][{action}] of {label} must list (probability, next state, reward, "
                f"terminated): {error}"
            ) from None
    if not rows:
        raise ValueError(f"the table P of {label} lists no outcome for any state and action")
    outcomes = Outcomes(*map(np.array, zip(*rows, strict=True)))
    if (wrong := np.flatnonzero(~np.isin(outcomes.next_state, np.arange(shape[0])))).size:
        state, action, next_state, *_ = rows[wrong[0]]
        raise ValueError(
            f"P[{state}][{action}] of {label} leads to state {next_state}; "
            f"states run from 0 to {shape[0] - 1}"
        )
    return outcomes


def _lookup(table: Any, index: int) -> Any:
    """`table[index]`, or {} if a dict omits it, as for a terminal state or an illegal action."""
    return table.get(index, {}) if isinstance(table, Mapping) else table[index]


def _terminal_states(outcomes: Outcomes, num_states: int) -> np.ndarray:
    """The states that are entered only on termination, and whose outcomes are at most self-loops.

    The self-loops must terminate with reward 0, so marking these states changes no value.
    CliffWalking's goal is not terminal in this sense, because its outcomes lead to other states.
    """
    state, _, next_state, probability, reward, terminates = outcomes
    terminal = np.ones(num_states, bool)
    terminal[state[(next_state != state) | (reward != 0) | ~terminates]] = False
    terminal[next_state[~terminates & (probability > 0)]] = False
    return terminal
