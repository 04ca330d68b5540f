"""The Q-learning step, single or double, for a whole ensemble of tables at once."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.numerics import computed_once, count_power
from wqljax.core.policies import highest, pick_at_best, softmax_draw
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen, static, with_entry
from wqljax.tabular.agents.base import (
    BuiltInAgent,
    StepSize,
    check_step_size,
    count_visit,
    reward_top_and_span,
    step_size_at,
)
from wqljax.tabular.protocol import Transition


class QTables(NamedTuple):
    # [S, A, 1 or 2 tables, heads]
    values: Array
    # The same, but with one count for all heads if they always learn together.
    visits: Array
    discount: Array

    @classmethod
    def starting_at(
        cls, values: Array, discount: float, *, double: bool, counts_by_head: bool = False
    ) -> "QTables":
        """From [S, A, heads] values. A head's two tables start equal."""
        tables = jnp.stack([values] * (1 + double), axis=2)
        visits = jnp.zeros(tables.shape if counts_by_head else (*tables.shape[:3], 1), jnp.uint32)
        return cls(tables, visits, jnp.asarray(discount, float))

    def estimates(self, *state: Any) -> Array:
        """[S, A, heads] means of each head's tables, or with a state, [A, heads]."""
        values = entry(self.values, *state)
        first, last = values[..., 0, :], values[..., -1, :]
        return first if values.shape[-2] == 1 else (first + last) / 2

    def learn(
        self,
        key: Array,
        transition: Transition,
        step_size: Callable[[Array], Any],
        learners: Any = True,
    ) -> "QTables":
        """One step for the heads that `learners` marks. One coin picks the table for them all."""
        q_next, mask = entry(self.values, transition.next_observation), transition.next_mask
        actions, tables, _ = q_next.shape
        if tables == 1:
            table: Any = 0
            v_next = jax.vmap(highest, (1, None))(q_next[:, 0], mask)
        else:
            draws = jax.random.uniform(key, (actions + 1,))
            table = draws[-1] < 0.5
            own, other = (jnp.where(table, q_next[:, 1 - k], q_next[:, k]) for k in (0, 1))
            v_next = pick_at_best(other, own, draws[:-1], mask)

        where = (transition.observation, transition.action, table)
        visits, count = count_visit(self.visits, *where, by=learners)
        old, step = entry(self.values, *where), step_size(count)
        target = transition.reward + jnp.where(transition.terminated, 0, self.discount) * v_next
        learned = jnp.where(learners, (1 - step) * old + step * target, old)
        return QTables(with_entry(self.values, learned, *where), visits, self.discount)


# MERGED: Q-learning (Watkins, 1989) and Double Q-learning (van Hasselt, 2010).

# The setting that belongs to each exploration alone.
_OWN_SETTING = {"epsilon_greedy": "epsilon", "boltzmann": "q_max", "cooling": "temperature"}


class QLearningState(NamedTuple):
    tables: QTables
    state_visits: Array
    # Boltzmann's, on a state's first visit.
    temperature: Array


@frozen
class QLearning(BuiltInAgent):
    """Q-learning with dithering exploration. n below counts a state's visits, this one included.

    Attributes:
        double: keep two tables, and value the one's best action by the other.
        exploration: "epsilon_greedy" has ε = n^-0.2. "boltzmann" is the WQL paper's softmax, with
            inverse temperature 1.5·q_max / n^0.5, which heats up. "cooling" is a softmax whose
            temperature is temperature / n^0.5.
        exploration_power: in place of that 0.2 or 0.5.
        epsilon: a constant ε, in place of the decaying one.
        q_max: for "boltzmann"; by default the highest value that the rewards allow.
        temperature: for "cooling"; by default the span of the rewards over 1 - discount.
        initial_value: where the tables start.
        step_size_power, step_size: as for `WQL`.
    """

    double: bool = static(default=False)
    exploration: Literal["epsilon_greedy", "boltzmann", "cooling"] = static(
        default="epsilon_greedy"
    )
    exploration_power: float | None = None
    epsilon: float | None = None
    q_max: float | None = None
    temperature: float | None = None
    initial_value: float = 0.0
    step_size_power: float = 0.2
    step_size: StepSize = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_flag("double", self.double)
        checks.check_choice("exploration", self.exploration, _OWN_SETTING)
        foreign = [name for kind, name in _OWN_SETTING.items() if kind != self.exploration]
        self._refuse(foreign, f"exploration={self.exploration!r}")
        if self.epsilon is not None:
            checks.check_number("epsilon", self.epsilon, 0, 1)
            self._refuse(["exploration_power"], "a constant epsilon")
        if self.exploration_power is not None:
            checks.check_number("exploration_power", self.exploration_power, 0, math.inf, "[)")
        for name in filter(self._changed, ("q_max", "temperature")):
            checks.check_number(name, getattr(self, name), 0, 1e36, "(]")
        checks.check_number("initial_value", self.initial_value, -1e36, 1e36)
        check_step_size(self.step_size, self.step_size_power, self._changed("step_size_power"))

    def validate(self, spec: TaskSpec) -> None:
        """Raise ValueError if the paper's temperature has no meaning on this task."""
        if self.exploration == "boltzmann" and self.q_max is None and spec.value_range[1] <= 0:
            raise ValueError(
                "exploration='boltzmann' needs a positive q_max, and no value of this task is "
                "positive; give q_max, or use exploration='cooling'"
            )

    def init(self, key: Array, spec: TaskSpec) -> QLearningState:
        """Every pair starts at `initial_value`."""
        self.validate(spec)
        values = jnp.full((spec.num_states, spec.num_actions, 1), self.initial_value, float)
        return QLearningState(
            QTables.starting_at(values, spec.discount, double=self.double),
            jnp.zeros(spec.num_states, jnp.uint32),
            jnp.asarray(self._first_temperature(spec), float),
        )

    def q_values(self, state: QLearningState) -> Array:
        """[S, A] values: for a double agent, the mean of its tables."""
        return state.tables.estimates()[..., 0]

    def _first_temperature(self, spec: TaskSpec) -> Any:
        if self.exploration == "boltzmann":
            return 1 / (1.5 * (spec.value_range[1] if self.q_max is None else self.q_max))
        if self.temperature is not None:
            return self.temperature
        return (reward_top_and_span(spec)[1] or 1) / (1 - spec.discount)

    def _act(self, key: Array, state: QLearningState, observation: Any, mask: Any) -> Array:
        q = state.tables.estimates(observation)[:, 0]
        count = entry(state.state_visits, observation).astype(q.dtype) + 1
        power = self.exploration_power
        if self.exploration == "epsilon_greedy":
            decayed = count_power(count, -(0.2 if power is None else power))
            draws = jax.random.uniform(key, (len(q) + 1,))
            explores = draws[-1] < (decayed if self.epsilon is None else self.epsilon)
            return pick_at_best(jnp.arange(len(q)), jnp.where(explores, 0, q), draws[:-1], mask)

        power = 0.5 if power is None else power
        heating = count_power(count, power if self.exploration == "boltzmann" else -power)
        temperature = jnp.maximum(state.temperature * heating, jnp.finfo(q.dtype).tiny)
        # Measured from the best, or values of 10⁶ would swallow the noise that breaks their ties.
        q = computed_once(q)
        return softmax_draw(key, (q - highest(q, mask)) / temperature, mask)

    def _update(self, key: Array, state: QLearningState, transition: Transition) -> QLearningState:
        tables = state.tables.learn(
            key, transition, lambda count: step_size_at(count, self.step_size, self.step_size_power)
        )
        state_visits, _ = count_visit(state.state_visits, transition.observation)
        return QLearningState(tables, state_visits, state.temperature)
