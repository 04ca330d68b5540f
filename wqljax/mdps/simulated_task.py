"""`simulated`: a task with finitely many states and no model, which can only be stepped."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.environments import gymnasium, gymnax, simulators
from wqljax.environments.spaces import start_of
from wqljax.experiments.identity import describe_with_data
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.spec import Criterion, TaskSpec, checked_range
from wqljax.mdps.state_index import MOST_PAIRS, StateIndex, gymnax_index
from wqljax.mdps.validation import Names

GUESSED_DISCOUNT, GUESSED_REWARD_RANGE = 0.99, (-1.0, 1.0)
EVAL_EPISODES = 100


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SimulatedTask:
    """An environment as a tabular agent's task. Build one with `wq.mdps.simulated`.

    Attributes:
        spec: what agents are told: the sizes, the discount, the time limit and the reward range.
    """

    name: str
    spec: TaskSpec
    best_return: float | None
    uniform_return: float | None
    eval_episodes: int
    # The members that start with _ are shared within the library, but are not for users.
    # A `Source` from one of the modules of `environments`.
    _source: Any
    _index: StateIndex
    _record: dict[str, Any]

    def state_index(self, observation: Any) -> int:
        """The row of the agents' tables that stands for an observation of the environment."""
        return self._index(observation)

    def observation(self, state_index: int) -> Any:
        """The observation that a row stands for. With `discretize`, what that returns for it."""
        return self._index.observation(check_count("state_index", state_index, 0, self._last_state))

    @property
    def num_states(self) -> int:
        return self.spec.num_states

    @property
    def num_actions(self) -> int:
        return self.spec.num_actions

    @property
    def criterion(self) -> Criterion:
        return self.spec.criterion

    @property
    def discount(self) -> float:
        return self.spec.discount

    @property
    def horizon(self) -> int | None:
        return self.spec.horizon

    @property
    def reward_range(self) -> tuple[float, float]:
        return self.spec.reward_range

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self._index.names

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """The environment's own numbers, if they do not start at 0."""
        start = start_of(getattr(self._source, "action_space", None))
        return tuple(map(str, range(start, start + self.num_actions))) if start else None

    def __repr__(self) -> str:
        return (
            f"simulated({self.name!r}, {self.num_states} states, {self.num_actions} actions, "
            f"discount={self.discount}, horizon={self.horizon})"
        )

    def _describe(self) -> dict[str, Any]:
        """The description that is stored with results."""
        own = {x: getattr(self, x) for x in ("best_return", "uniform_return", "eval_episodes")}
        record = {"name": self.name} | dataclasses.asdict(self.spec) | own | self._record
        return json.loads(json.dumps(record))

    @property
    def _last_state(self) -> int:
        return self.num_states - 1

    @property
    def _time_limit(self) -> int | None:
        return self.horizon

    @property
    def _names(self) -> Names:
        return Names(self.state_names, self.action_names)

    @property
    def _is_masked(self) -> bool:
        return self._source.masked

    @property
    def _is_on_host(self) -> bool:
        return isinstance(self._source, gymnasium.Source)


TabularTask = FiniteMDP | SimulatedTask


def simulated(
    env: Any,
    *,
    env_params: Any = None,
    discretize: Callable[[Any], Any] | None = None,
    num_states: int | Sequence[int] | None = None,
    criterion: Criterion = "discounted",
    discount: float | None = None,
    horizon: int | Literal["env"] | None = "env",
    reward_range: tuple[float, float] | None = None,
    continuing_reward_range: tuple[float, float] | None = None,
    best_return: float | None = None,
    uniform_return: float | None = None,
    eval_episodes: int = EVAL_EPISODES,
    name: str | None = None,
) -> SimulatedTask:
    """A task for `wq.sweep` from an environment that has no table of transitions.

    Args:
        env: a Gymnasium environment, its id, or a function that makes one; a gymnax environment,
            the pair that `gymnax.make` returns, or `lambda key: env`; or a JAX simulator, which
            has `num_states`, `num_actions`, `reset(key) -> (state, observation)`,
            `step(key, state, action) -> (state, observation, reward, terminated)`, and may have
            `action_mask(state)`.
        env_params: gymnax's parameters, or a dict of options for an id or a function.
        discretize: a function from an observation to a whole number below `num_states`, or to
            several. It is compiled, unless the environment is Gymnasium's.
        num_states: how many values `discretize` has, or a tuple with that count for each entry.
        criterion: "discounted", "finite_horizon" or "average".
        discount: in [0, 1]. If it is not given, it is 0.99, with a warning.
        horizon: a time limit in steps, up to the environment's own, which is the default.
        reward_range: the (lowest, highest) reward, from which agents derive their priors. If it is
            not given, it is (-1, 1), with a warning. A reward outside it warns too.
        continuing_reward_range: the same for the steps that do not terminate; by default,
            `reward_range`. At discount 1 with no time limit, the default is (0, 0) if that is
            within `reward_range`, since any other leaves the values unbounded.
        best_return: the optimal policy's mean episode return, which scores need.
        uniform_return: that of the uniform policy. Given only `best_return`, it is estimated.
        eval_episodes: the episodes of each evaluation, in a sweep with `greedy_return=True`.
        name: what results and plots call the task.

    >>> task = simulated("Blackjack-v1", discount=1, reward_range=(-1, 1))
    >>> task.num_states, task.state_index((14, 10, 0)), task.observation(328)
    (704, 328, (14, 10, 0))
    """
    source = _find_source(env, env_params)
    index = _state_index(source, discretize, num_states)
    actions = getattr(source, "num_actions", None) or int(source.action_space.n)
    if index.size * actions > MOST_PAIRS:
        raise ValueError(
            f"{source.name} would have {index.size * actions:,} state-action pairs; the limit is "
            f"{MOST_PAIRS:,}"
        )
    limit = _time_limit(source, criterion, horizon)
    guesses = [f"discount={GUESSED_DISCOUNT}"] * (discount is None)
    guesses += ["reward_range=(-1, 1)"] * (reward_range is None)
    discount = GUESSED_DISCOUNT if discount is None else discount
    low, high = checked_range(
        "reward_range", GUESSED_REWARD_RANGE if reward_range is None else reward_range
    )
    if continuing_reward_range is None:
        is_unbounded = criterion == "discounted" and discount == 1 and limit is None
        continuing_reward_range = (0, 0) if is_unbounded and low <= 0 <= high else (low, high)
    spec = TaskSpec(
        num_states=index.size,
        num_actions=actions,
        discount=discount,
        reward_range=(low, high),
        continuing_reward_range=continuing_reward_range,
        horizon=limit,
        criterion=criterion,
    )
    if criterion == "average" and best_return is not None and uniform_return is None:
        raise ValueError("under criterion='average', best_return needs uniform_return beside it")
    task = SimulatedTask(
        name=source.name if name is None else str(name),
        spec=spec,
        best_return=_checked_return("best_return", best_return),
        uniform_return=_checked_return("uniform_return", uniform_return),
        eval_episodes=check_count("eval_episodes", eval_episodes, 1, 10**6),
        _source=_with_time_limit(source, limit),
        _index=index,
        _record=_record(source, index, discretize),
    )
    if guesses:
        warnings.warn(
            f"{source.name} does not say what agents should assume, so they get the guess "
            f"{' and '.join(guesses)}. State yours in wq.mdps.simulated",
            stacklevel=2,
        )
    return task


def warn_of_table(task: SimulatedTask) -> None:
    """For an environment that the user did not ask to simulate."""
    if not task._is_on_host:
        return
    with contextlib.closing(task._source.make()) as env:
        if env.has_wrapper_attr("P"):
            warnings.warn(
                f"{task.name} lists its transitions in a table P. With "
                "wq.FiniteMDP.from_gymnasium(env), a sweep has exact regret and scores, and is far "
                "faster",
                stacklevel=5,
            )


def is_environment(given: Any) -> bool:
    """Whether `simulated` is the one to check it. A function of a seed is not."""
    is_instance = hasattr(given, "step") and not isinstance(given, type)
    return is_instance or isinstance(given, str) or gymnax.is_gymnax_pair(given)


def _find_source(env: Any, params: Any) -> Any:
    if isinstance(env, str) and (env_id := gymnax.explicit_gymnax_id(env)):
        from gymnax import make

        options = params if isinstance(params, dict) else {}
        env, params = make(env_id, **options)[0], None if options else params
    if gymnax.is_gymnax_pair(env):
        env, params = env[0], env[1] if params is None else params
    if isinstance(env, FiniteMDP | SimulatedTask):
        raise TypeError(f"{env.name} is a task already: pass it to wq.sweep as it is")
    source: Any = gymnasium.find(env, params) or gymnax.find(env, params)
    if source is None and (source := simulators.find(env)) and params is not None:
        raise TypeError(f"{source.name} is a JAX simulator, so it takes no env_params")
    if source is None:
        hint = f": write {env.__name__}()" if isinstance(env, type) else ""
        raise TypeError(
            f"expected a Gymnasium or gymnax environment, or a JAX simulator; got {env!r:.80}{hint}"
        )
    if getattr(source, "num_envs", None) is not None:
        raise TypeError("a sweep makes a copy for each run: pass one environment, not a vector")
    return source


def _state_index(source: Any, discretize: Any, num_states: Any) -> StateIndex:
    if discretize is not None and not callable(discretize):
        raise TypeError(f"discretize must be a function of the observation, got {discretize!r:.80}")
    if isinstance(source, simulators.Source) and num_states is None and discretize is None:
        num_states = getattr(source.simulator, "num_states", None)
        if num_states is None:
            raise TypeError(f"{source.name} needs the attribute num_states, or a discretize")
    if num_states is not None:
        index = StateIndex.of_sizes(num_states, discretize)
    elif discretize is not None:
        raise ValueError("discretize needs num_states, the number of values that it returns")
    else:
        space, is_gymnax = source.observation_space, isinstance(source, gymnax.Source)
        known = gymnax_index(source.name, space) if is_gymnax else None
        index = known or StateIndex.of_space(space, source.name)
    if not isinstance(source, gymnasium.Source):
        jax.eval_shape(lambda key: _trace_a_step(source, index, key), jax.random.key(0))
    return index


def _trace_a_step(source: Any, index: StateIndex, key: jax.Array) -> None:
    env = source.instance(key)
    state, first, _ = env.reset(key)
    if (final := env.step(key, state, np.int32(0))[1].final_observation) is None:
        raise ValueError(
            f"{source.name}'s step must give info['final_observation'], as gymnax's do"
        )
    index.traced(first), index.traced(final)


def _time_limit(source: Any, criterion: str, horizon: Any) -> int | None:
    own = source.max_episode_steps
    if isinstance(horizon, str) and horizon == "env":
        return None if criterion == "average" else own
    limit = None if horizon is None else check_count("horizon", horizon)
    if criterion == "average":
        if limit is not None:
            raise ValueError("criterion='average' has no time limit, so it takes no horizon")
    elif own is not None and (limit is None or limit > own):
        raise ValueError(
            f"{source.name} ends its episodes after {own:,} steps, so the horizon cannot be "
            f"{horizon}. Change the limit in the environment itself"
        )
    return limit


def _with_time_limit(source: Any, limit: int | None) -> Any:
    """A Gymnasium environment resets itself, so it must know. A compiled loop counts the steps."""
    if not isinstance(source, gymnasium.Source) or limit in (None, source.max_episode_steps):
        return source
    from gymnasium.wrappers import TimeLimit

    assert limit is not None
    return dataclasses.replace(source, make=lambda: TimeLimit(source.make(), limit))


def _checked_return(name: str, value: Any) -> float | None:
    if value is not None:
        check_number(name, value)
    return None if value is None else float(value)


def _record(source: Any, index: StateIndex, discretize: Any) -> dict[str, Any]:
    library = type(source).__module__.rpartition(".")[2]
    env = json.loads(source.record) if isinstance(source.record, str) else source.record
    record = {"simulated": library, "env": env, "state_sizes": list(index.sizes)}
    return record | {"discretize": describe_with_data(discretize)}
