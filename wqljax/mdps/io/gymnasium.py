"""Read a Gymnasium environment that lists its transitions in `P`, as the toy-text ones do."""

import contextlib
import difflib
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from wqljax.checks import check_count, check_flags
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
# The limit for a table without an environment, whose sizes come from its largest numbers.
_MAX_PAIRS = 2_000_000


class NoTableError(ValueError):
    """The environment does not list its transitions, so it can only be simulated."""


class _Table(NamedTuple):
    """What is read from an environment, or from its table alone."""

    outcomes: Outcomes
    shape: tuple[int, int]
    initial: Any
    label: str
    time_limit: int | None


def read_gymnasium(
    env: Any, options: dict[str, Any], initial: Any, renormalize: bool
) -> tuple[Dynamics, str, int | None]:
    """The dynamics of an environment, an id or a table, its name, and its time limit if any.

    `options` go to `gymnasium.make`. `initial` overrides the start, unless it is None.
    """
    if options and not isinstance(env, str):
        raise TypeError(
            f"{', '.join(options)} would go to gymnasium.make, but this environment is made "
            "already; pass its id in its place"
        )
    is_bare = isinstance(env, Mapping | list)
    table = _read_bare_table(env, initial) if is_bare else _read_environment(env, options, initial)
    available = np.zeros(table.shape, bool)
    available[table.outcomes.state, table.outcomes.action] = True
    dynamics = build_dynamics(
        table.outcomes,
        table.shape,
        initial=table.initial,
        terminal=_terminal_states(table.outcomes, table.shape[0]),
        available=available,
        renormalize=renormalize,
    )
    return dynamics, table.label, table.time_limit


def _read_environment(env: Any, options: dict[str, Any], initial: Any) -> _Table:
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
                "expected one Gymnasium environment, its table P, or an id like 'FrozenLake-v1'; "
                f"got a {type(env).__name__}"
            )
        # The wrappers from the outside in, and then the environment itself.
        layers = [env]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        base = layers[-1]
        label = base.spec.id if base.spec else type(base).__name__
        depth = _depth_of_table(layers, label)
        shape = _table_shape(gymnasium, layers[depth], label)
        _check_transparent(gymnasium, layers[:depth], label)
        if layers[depth] is base:
            _check_follows_table(base, label)
        outcomes = _outcomes(layers[depth].P, np.ndindex(shape), label)
        _check_next_states(outcomes, shape[0], label)
        if initial is None:
            initial = _start_distribution(gymnasium, layers, label)
        # `env.spec` lacks the limit if the environment did not come from `make`.
        limits = [
            x._max_episode_steps for x in layers if isinstance(x, gymnasium.wrappers.TimeLimit)
        ]
    return _Table(outcomes, shape, initial, label, min(limits, default=None))


def _read_bare_table(table: Any, initial: Any) -> _Table:
    label = "table"
    states = _indices(table, "P")
    pairs = [(s, a) for s in states for a in _indices(table[s], f"P[{s}]")]
    outcomes = _outcomes(table, pairs, label)
    num_states = 1 + max(*states, int(outcomes.next_state.max()))
    num_actions = 1 + max(action for _, action in pairs)
    if num_states * num_actions > _MAX_PAIRS:
        raise ValueError(
            f"the table P numbers its states up to {num_states - 1:,} and its actions up to "
            f"{num_actions - 1:,}; the limit is {_MAX_PAIRS:,} state-action pairs"
        )
    _check_next_states(outcomes, num_states, label)
    if initial is None and 0 not in outcomes.state:
        raise ValueError("the table P has no outcome for state 0; give the start as `initial`")
    return _Table(
        outcomes, (num_states, num_actions), 0 if initial is None else initial, label, None
    )


def _indices(level: Any, name: str) -> list[int]:
    """The states of a table, or the actions of a state."""
    if not isinstance(level, Mapping | list | tuple):
        raise ValueError(f"{name} must be a dict or a list, got a {type(level).__name__}")
    keys = list(level) if isinstance(level, Mapping) else range(len(level))
    return sorted(check_count(f"each key of {name}", key, 0) for key in keys)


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


def _depth_of_table(layers: list[Any], label: str) -> int:
    """The index of the layer that the outermost table `P` describes.

    A wrapper that only passes on an inner table has none of its own.
    """
    tables = [getattr(layer, "P", None) for layer in layers]
    outermost = next((table for table in tables if table is not None), None)
    if outermost is None:
        raise NoTableError(
            f"{label} has no table of transitions, P, to read a finite task from; "
            "FrozenLake, CliffWalking and Taxi have one. A sweep can run without it"
        )
    return max(depth for depth, table in enumerate(tables) if table is outermost)


def _table_shape(gymnasium: Any, layer: Any, label: str) -> tuple[int, int]:
    sizes = []
    for kind in ("observation_space", "action_space"):
        space = getattr(layer, kind, None)
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(f"the {kind} of {label} must be Discrete, from 0; got {space}")
        sizes.append(int(space.n))
    return sizes[0], sizes[1]


def _transparent_wrappers(gymnasium: Any) -> list[Any]:
    return [gymnasium.Wrapper, *(getattr(gymnasium.wrappers, x) for x in _TRANSPARENT_WRAPPERS)]


def _check_transparent(gymnasium: Any, wrappers: list[Any], label: str) -> None:
    for kind in map(type, wrappers):
        if not any(_shares_step_and_reset(kind, x) for x in _transparent_wrappers(gymnasium)):
            raise ValueError(
                f"{label} is wrapped in {kind.__name__}, which may change what its table P says. "
                "Give that wrapper a table P of its own; or, to read the table as it is, pass "
                "env.unwrapped and a horizon"
            )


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
                stacklevel=5,
            )


def _start_distribution(gymnasium: Any, layers: list[Any], label: str) -> Any:
    """The outermost start distribution, unless a wrapper outside it resets in its own way."""
    for layer in layers:
        # `isd` is the name in environments that were written for the older Gym.
        for attribute in ("initial_state_distrib", "isd"):
            if hasattr(layer, attribute):
                return getattr(layer, attribute)
        if not any(type(layer).reset is x.reset for x in _transparent_wrappers(gymnasium)):
            break
    raise ValueError(
        f"{label} does not say where episodes start; pass `initial`, or give "
        f"{type(layer).__name__} an initial_state_distrib, with a probability for each state"
    )


def _outcomes(table: Any, pairs: Iterable[tuple[int, ...]], label: str) -> Outcomes:
    """The outcomes in `P`. Two with the same next state stay separate, as rewards may differ."""
    rows = []
    for state, action in pairs:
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
    return Outcomes(*map(np.array, zip(*rows, strict=True)))


def _check_next_states(outcomes: Outcomes, num_states: int, label: str) -> None:
    is_wrong = (outcomes.next_state < 0) | (outcomes.next_state >= num_states)
    if (wrong := np.flatnonzero(is_wrong)).size:
        state, action, next_state = (column[wrong[0]] for column in outcomes[:3])
        raise ValueError(
            f"P[{state}][{action}] of {label} leads to state {next_state}; "
            f"states run from 0 to {num_states - 1}"
        )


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
