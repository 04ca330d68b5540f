"""A finite Markov decision process, stored as a list of outcomes."""

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from wqljax.checks import check_choice, check_count, check_discount
from wqljax.mdps import validation
from wqljax.mdps.graphs import reachable
from wqljax.mdps.io.npz import read_npz
from wqljax.mdps.spec import TaskSpec
from wqljax.mdps.validation import Names


class Outcomes(NamedTuple):
    """Parallel arrays with one entry for each way that a (state, action) pair can turn out."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminates: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FiniteMDP:
    """A task with finitely many states and actions, in float64. A `from_` method builds one.

    Memory follows the number of possible transitions, not states x states.

    Attributes:
        initial: [S] start probabilities.
        terminal: [S] booleans, the states whose entry ends an episode.
        available: [S, A] booleans, the actions that each state offers.
        state_names, action_names: tuples of strings, or None.
    """

    num_states: int
    num_actions: int
    initial: np.ndarray
    terminal: np.ndarray
    available: np.ndarray
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...] | None
    discount: float
    horizon: int | None
    name: str
    # The call that built the dynamics, for the record.
    _origin: str
    # Sorted by state, then action. A pair has some if, and only if, it is on offer.
    _outcomes: Outcomes
    # The std of the Gaussian noise on each outcome's reward, or None if there is none.
    _reward_std: np.ndarray | None

    def __post_init__(self) -> None:
        check_discount(self.discount)
        self.__dict__.update(discount=float(self.discount), name=str(self.name))
        if self.horizon is not None:
            self.__dict__.update(horizon=check_count("horizon", self.horizon))
        for array in (self.initial, self.terminal, self.available, *self._outcomes):
            array.flags.writeable = False

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        *,
        layout: str | None = None,
        initial: Any = 0,
        terminal: Any = None,
        available: Any = None,
        reward_std: Any = None,
        state_names: Any = None,
        action_names: Any = None,
        discount: float = 0.99,
        horizon: int | None = 100,
        name: str = "task",
    ) -> "FiniteMDP":
        """Build a task from dense arrays, or from sparse matrices.

        Args:
            transitions: [S, A, S] or [A, S, S] probabilities, or a list of one [S, S] matrix per
                action, dense or sparse. A terminal state's rows may be all zero.
            rewards: [S] for any step from that state, [S, A], or in the form of `transitions`
                when they depend on the next state.
            layout: "SAS" or "ASS". It is needed only if S equals A and both readings are valid
                tasks that differ. Then "auto" raises, and None warns and reads [S, A, S].
            initial: the start state, by number or name, or [S] start probabilities.
            terminal: [S] booleans. Entering such a state ends the episode.
            available: [S, A] booleans, the actions that each state offers. The other pairs'
                transitions and rewards are not read.
            reward_std: the std of Gaussian noise on the rewards: a number, or in any of their
                forms.
            state_names, action_names: strings for messages, results and plots.
            discount: in [0, 1).
            horizon: the steps after which an episode is cut off, or None for no limit.
            name: what results and plots call the task.

        >>> mdp = FiniteMDP.from_arrays([[[0.5, 0.5]], [[0.0, 1.0]]], [[0.0], [1.0]])
        >>> mdp.num_states, mdp.num_actions
        (2, 1)
        >>> stay = scipy.sparse.eye_array(10_000)
        >>> FiniteMDP.from_arrays([stay, stay], np.zeros((10_000, 2)))
        FiniteMDP('task', 10000 states, 2 actions, discount=0.99, horizon=100)
        """
        # The readers build on this module, so they are imported on use.
        from wqljax.mdps.io.arrays import read_arrays

        return read_arrays(
            transitions,
            rewards,
            layout=layout,
            initial=initial,
            terminal=terminal,
            available=available,
            reward_std=reward_std,
            state_names=state_names,
            action_names=action_names,
            discount=discount,
            horizon=horizon,
            name=name,
            origin="from_arrays(...)",
        )

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        initial: Any = None,
        discount: float = 0.99,
        horizon: int | None = 100,
        name: str | None = None,
    ) -> "FiniteMDP":
        """Build a task from rows of state, action, next_state, probability and reward.

        A state offers the actions that it has rows for, and is terminal if it has none. Columns
        reward_std and terminated are optional. Print the task to see its terminal states, among
        which a typo shows. The limits are 64 MB, 1,048,576 lines, and 2,000,000 for
        states x actions.

        Args:
            path: a UTF-8 file, with commas, semicolons or tabs between its cells.
            initial: a state's name, {name: probability}, or [S] probabilities. By default, the
                first state.
            discount: in [0, 1).
            horizon: the steps after which an episode is cut off, or None for no limit.
            name: what results and plots call the task. By default, the file's, less its ending.
        """
        from wqljax.mdps.io.csv import read_csv

        return read_csv(path, initial=initial, discount=discount, horizon=horizon, name=name)

    @classmethod
    def from_npz(
        cls,
        path: str | os.PathLike[str],
        *,
        layout: str | None = None,
        discount: float | None = None,
        **overrides: Any,
    ) -> "FiniteMDP":
        """Build a task from a file of `np.savez(path, transitions=..., rewards=..., ...)`.

        Its keys are the arguments of `from_arrays`, in any letter case, or P, T and R. An argument
        given here takes the place of the file's. Nothing is unpickled, and a file of over 50
        million numbers is refused.
        """
        file = Path(path).expanduser()
        given: dict[str, Any] = {"layout": layout, "discount": discount} | overrides
        # To a horizon alone, None means something: no limit.
        given = {key: x for key, x in given.items() if x is not None or key == "horizon"}
        defaults: dict[str, Any] = {"layout": "auto", "name": file.stem}
        return cls.from_arrays(**defaults | read_npz(file) | given)

    @classmethod
    def from_gymnasium(
        cls,
        env_or_id: Any,
        *,
        discount: float = 0.99,
        horizon: int | Literal["env"] | None = "env",
        name: str | None = None,
        **make_kwargs: Any,
    ) -> "FiniteMDP":
        """Build a task from a Gymnasium environment that lists its transitions in `P`.

        Args:
            env_or_id: an environment, which is neither stepped nor changed, or its id.
            discount: in [0, 1).
            horizon: a number of steps, or None for no limit. By default, the environment's limit.
            name: what results and plots call the task. By default, its id.
            make_kwargs: with an id, the options of `gymnasium.make`.

        >>> FiniteMDP.from_gymnasium("FrozenLake-v1", map_name="8x8")
        FiniteMDP('FrozenLake-v1', 64 states, 4 actions, discount=0.99, horizon=100)
        """
        from wqljax.mdps.io.gymnasium import read_gymnasium

        return read_gymnasium(
            env_or_id, discount=discount, horizon=horizon, name=name, options=make_kwargs
        )

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Dense transitions [S, A, S] and expected rewards [S, A].

        Terminal states loop, unpaid. A pair that is not on offer has zeros.
        """
        outcomes = self._outcomes
        transitions = np.zeros((self.num_states, self.num_actions, self.num_states))
        np.add.at(transitions, outcomes[:3], outcomes.probability)
        return transitions, self._expected_rewards.copy()

    def replace(self, **changes: Any) -> "FiniteMDP":
        """The same dynamics with another `discount`, `horizon` or `name`."""
        for setting in changes:
            check_choice("task setting", setting, ["discount", "horizon", "name"])
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def spec(self) -> TaskSpec:
        """What an agent may know. Its ranges count a terminal state's unpaid loop."""
        continuing = self._outcomes.reward[~self._outcomes.terminates]
        if not continuing.size:
            # Every step terminates, and only a continuing reward of 0 adds nothing to the bounds.
            continuing = np.zeros(1)
        paid = np.concatenate([self._outcomes.reward, continuing])
        return TaskSpec(
            num_states=self.num_states,
            num_actions=self.num_actions,
            discount=self.discount,
            reward_range=(paid.min(), paid.max()),
            continuing_reward_range=(continuing.min(), continuing.max()),
        )

    def _describe(self) -> dict[str, Any]:
        """The task's name, sizes and a digest of its model, as results record them."""
        digest = hashlib.sha256()
        for array in (self.initial, *self._outcomes):
            digest.update(array.astype("<f8").tobytes())
        # Only when in use, so that a stored experiment without them is still recognised.
        if self._reward_std is not None:
            digest.update(b"reward_std" + self._reward_std.astype("<f8").tobytes())
        if any(self._names):
            digest.update(json.dumps(self._names).encode())
        shown = ("name", "num_states", "num_actions", "discount", "horizon")
        record = {field: getattr(self, field) for field in shown}
        return record | {"origin": self._origin, "sha256": digest.hexdigest()}

    def __repr__(self) -> str:
        named = "".join(
            f", {kind}=[{', '.join(first_few(list(map(repr, names))))}]"
            for kind, names in landmarks(self).items()
        )
        return (
            f"FiniteMDP({self.name!r}, {self.num_states} states, {self.num_actions} actions, "
            f"discount={self.discount}, horizon={self.horizon}{named})"
        )

    @property
    def _names(self) -> Names:
        return Names(self.state_names, self.action_names)

    @functools.cached_property
    def _pairs(self) -> np.ndarray:
        """Each outcome's pair, numbered state·A + action."""
        return self._outcomes.state * self.num_actions + self._outcomes.action

    @functools.cached_property
    def _expected_rewards(self) -> np.ndarray:
        return self._expected(self._outcomes.reward)

    def _expected(self, values: np.ndarray) -> np.ndarray:
        """[S, A] means of a value that each outcome has; 0 for a pair that is not on offer."""
        totals = np.bincount(self._pairs, self._outcomes.probability * values, self.available.size)
        return totals.reshape(self.available.shape)

    @functools.cached_property
    def _continuation(self) -> scipy.sparse.csr_array:
        """[S·A, S]: the probability of reaching each state with the episode still going."""
        outcomes, going = self._outcomes, ~self._outcomes.terminates
        return scipy.sparse.csr_array(
            (outcomes.probability[going], (self._pairs[going], outcomes.next_state[going])),
            shape=(self.num_states * self.num_actions, self.num_states),
        )


def check_task(mdp: object) -> None:
    if not isinstance(mdp, FiniteMDP):
        hint = f": write {mdp.__name__}()" if hasattr(mdp, "__name__") else ""
        raise TypeError(f"expected a FiniteMDP, got a {type(mdp).__name__}{hint}")


def build_mdp(
    outcomes: Outcomes,
    *,
    num_actions: int,
    initial: Any,
    terminal: np.ndarray,
    discount: float,
    horizon: int | None,
    name: str,
    origin: str,
    available: Any = None,
    reward_std: Any = None,
    state_names: Any = None,
    action_names: Any = None,
) -> FiniteMDP:
    """Check the outcomes, sort them, and take the rounding out of their sums.

    Outcomes of pairs that are not `available` are dropped unread. `reward_std` is a number, or
    one for each outcome.
    """
    num_states = len(terminal)
    names = Names.checked(state_names, action_names, (num_states, num_actions))
    offered = validation.offered_actions(available, terminal, num_actions, names)
    needed = offered & ~terminal[:, None]
    # An episode may start in a terminal state, which must then offer something.
    available = offered | (offered.sum(axis=1, keepdims=True) == 0)
    pairs = outcomes.state * num_actions + outcomes.action
    chances = np.where(offered.ravel()[pairs], outcomes.probability, 0)
    sums = validation.probability_sums(pairs, chances, needed, names)

    kept = (chances > 0) & needed.ravel()[pairs]
    live = Outcomes(*(column[kept] for column in outcomes))
    live = live._replace(probability=live.probability / sums[pairs[kept]])
    stds = np.broadcast_to(0.0 if reward_std is None else reward_std, kept.shape)[kept]
    validation.check_outcome_values(pairs[kept], live.reward, stds, num_actions, names)
    # An episode that starts in a terminal state ends at its first step, unpaid.
    state, action = np.nonzero(available & terminal[:, None])
    ones = np.ones(len(state))
    loops = Outcomes(state, action, state, ones, 0 * ones, ones.astype(bool))

    merged = Outcomes(*(np.concatenate(columns) for columns in zip(live, loops, strict=True)))
    order = np.lexsort((merged.next_state, merged.action, merged.state))
    return FiniteMDP(
        num_states=num_states,
        num_actions=num_actions,
        initial=validation.start_probabilities(initial, num_states, names),
        terminal=terminal,
        available=available,
        state_names=names.states,
        action_names=names.actions,
        discount=discount,
        horizon=horizon,
        name=name,
        _origin=origin,
        _outcomes=Outcomes(*(column[order] for column in merged)),
        _reward_std=np.concatenate([stds, loops.reward])[order] if stds.any() else None,
    )


# MERGED: The states among which a mistyped name shows.

if TYPE_CHECKING:
    from wqljax.mdps.model import FiniteMDP

_MOST_LISTED = 20


def landmarks(mdp: "FiniteMDP") -> dict[str, list[str]]:
    """The names of each kind of state that the task has. Numbers would show no typo."""
    if (names := mdp.state_names) is None:
        return {}
    kinds = {"start": mdp.initial > 0, "terminal": mdp.terminal, "never_reached": ~_reached(mdp)}
    return {kind: [names[s] for s in np.flatnonzero(x)] for kind, x in kinds.items() if x.any()}


def first_few(words: list[str]) -> list[str]:
    rest = len(words) - _MOST_LISTED
    return [*words[:_MOST_LISTED], f"and {rest:,} more"] if rest > 0 else words


def _reached(mdp: "FiniteMDP") -> np.ndarray:
    outcomes, going = mdp._outcomes, ~mdp._outcomes.terminates
    edges = outcomes.state[going], outcomes.next_state[going]
    graph = scipy.sparse.csr_matrix((np.ones(going.sum()), edges), shape=(mdp.num_states,) * 2)
    reached = reachable(graph, np.flatnonzero(mdp.initial))
    reached[outcomes.next_state[reached[outcomes.state]]] = True
    return reached
