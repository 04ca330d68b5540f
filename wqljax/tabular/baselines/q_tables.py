"""The Q-learning step, single or double, for a whole ensemble of tables at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.core.policies import highest, pick_at_best
from wqljax.indexing import entry, with_entry
from wqljax.tabular.protocol import Transition
from wqljax.tabular.step_sizes import count_visit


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
