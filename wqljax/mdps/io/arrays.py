"""Build a task from arrays, in whichever layout they make sense."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from wqljax.checks import unknown_name
from wqljax.mdps import validation
from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp
from wqljax.mdps.validation import Names, floats


class AmbiguousLayoutWarning(UserWarning):
    """Arrays were read as [S, A, S], though they also describe another task as [A, S, S]."""


def read_arrays(
    transitions: Any, rewards: Any, *, layout: Any, reward_std: Any, **settings: Any
) -> FiniteMDP:
    """As `FiniteMDP.from_arrays`. `settings` are those of `build_mdp`."""
    # Programs rely on this guess. None can rely on it for an object array, so there we ask.
    may_guess = layout is None and not holds_objects(transitions)
    transitions = as_array_or_matrices("transitions", transitions)
    rewards = as_array_or_matrices("rewards", rewards)
    stds = as_array_or_matrices("reward_std", 0 if reward_std is None else reward_std)

    readings, complaints = [], []
    for fitting in fitting_layouts(transitions, _wanted(layout)):
        try:
            entries = read_entries(transitions, fitting)
            readings.append(_build(entries, rewards, stds, **settings))
        except ValueError as complaint:
            complaints.append(complaint)
    if not readings:
        raise _joined(complaints)

    (mdp, all_rewards), *others = readings
    if others and others[0][0]._describe() != mdp._describe():
        question = (
            f"with {mdp.num_states} states and as many actions, the transitions fit both "
            "[S, A, S] and [A, S, S]. Say which, with layout='SAS' or layout='ASS'"
        )
        if not may_guess:
            raise ValueError(question)
        warnings.warn(f"{question}. They were read as [S, A, S]", AmbiguousLayoutWarning, 3)
    validation.warn_of_unpaid_rewards(all_rewards, mdp.terminal, mdp._names)
    return mdp


def _wanted(layout: Any) -> str | None:
    word = layout.upper() if isinstance(layout, str) else ""
    if layout is None or word == "AUTO":
        return None
    if word not in LAYOUTS:
        raise ValueError(unknown_name("layout", layout, [*LAYOUTS, "auto"]))
    return word


def _joined(complaints: list[ValueError]) -> ValueError:
    """A fault's state and action depend on the layout, so each reading has its say."""
    first, last = str(complaints[0]), str(complaints[-1])
    if first == last:
        return complaints[0]
    return ValueError(f"read as [S, A, S], {first}. Read as [A, S, S], {last}")


def _build(
    entries: "Entries", rewards: Any, stds: Any, *, terminal: Any, **settings: Any
) -> tuple[FiniteMDP, np.ndarray]:
    """Also returns [S, A, k] rewards that hold each pair's extremes, paid or not."""
    num_states, num_actions = entries.shape
    paid, all_rewards = read_values("rewards", rewards, entries)
    if holds_sparse(stds) or stds.ndim:
        stds, _ = read_values("reward_std", stds, entries)

    names = Names.checked(settings["state_names"], settings["action_names"], entries.shape)
    terminal = validation.terminal_states(terminal, num_states)
    if (available := settings["available"]) is not None:
        offered = validation.offered_actions(available, terminal, num_actions, names)
        # People fill the other pairs with NaN or -inf.
        all_rewards = np.where(offered[:, :, None], all_rewards, 0)
    validation.check_rewards(all_rewards, names)

    outcomes = Outcomes(*entries[:4], paid, terminal[entries.next_state])
    mdp = build_mdp(
        outcomes, num_actions=num_actions, terminal=terminal, reward_std=stds, **settings
    )
    return mdp, all_rewards


# MERGED: Read the arrays that describe a task, dense or sparse, as a list of possible transitions

# The order of the axes: state, action, next state; or action, state, next state.
LAYOUTS = {"SAS": "[S, A, S]", "ASS": "[A, S, S]"}


class Entries(NamedTuple):
    """The non-zero transition probabilities, sorted by state, action and next state."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    # States and actions.
    shape: tuple[int, int]
    layout: str
    is_sparse: bool = False


def holds_objects(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1


def holds_sparse(values: Any) -> bool:
    is_list = holds_objects(values) or isinstance(values, list | tuple)
    return is_list and any(map(scipy.sparse.issparse, values))


def as_array_or_matrices(name: str, values: Any) -> Any:
    """A float64 array, or the list of matrices itself if any of them is sparse."""
    if scipy.sparse.issparse(values):
        # Whatever else it is may be too large to make dense.
        hint = "" if name == "transitions" else f"; for [S, A] {name} use .toarray()"
        raise ValueError(
            f"sparse {name} must be a list of one [S, S] matrix per action, got one matrix of "
            f"shape {list(values.shape)}{hint}"
        )
    if holds_sparse(values):
        return values
    return floats(name, list(values) if holds_objects(values) else values)


def fitting_layouts(transitions: Any, wanted: str | None) -> list[str]:
    """Those that the shape allows: both, if there are as many states as actions."""
    if holds_sparse(transitions):
        if wanted == "SAS":
            raise ValueError("sparse matrices come one per action, so their layout is 'ASS'")
        return ["ASS"]
    shape = transitions.shape
    is_table = len(shape) == 3 and 0 not in shape
    fitting = [x for x in LAYOUTS if is_table and shape[x.index("S")] == shape[2]]
    if wanted is None and not fitting:
        raise ValueError(
            f"transitions must have shape [S, A, S], got {list(shape)}, which is not [A, S, S] "
            "either; the last axis is the next state"
        )
    if wanted is not None and wanted not in fitting:
        hint = f", which fits layout={fitting[0]!r}" if fitting else ""
        raise ValueError(
            f"with layout={wanted!r}, transitions must have shape {LAYOUTS[wanted]}, "
            f"got {list(shape)}{hint}"
        )
    return fitting if wanted is None else [wanted]


def read_entries(transitions: Any, layout: str) -> Entries:
    if holds_sparse(transitions):
        chances = _by_pair("transitions", transitions)
        shape = (chances.shape[1], len(transitions))
        pairs = np.repeat(np.arange(chances.shape[0]), np.diff(chances.indptr))
        state, action = np.divmod(pairs, shape[1])
        next_state = chances.indices.astype(np.int64)
        return Entries(state, action, next_state, chances.data, shape, layout, is_sparse=True)
    table = _states_first(transitions, layout)
    state, action, next_state = where = np.nonzero(table)
    return Entries(state, action, next_state, table[where], table.shape[:2], layout)


def read_values(name: str, values: Any, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's value, from values by state, by pair or by transition.

    Also returns [S, A, k] values that hold each pair's extremes, possible or not.
    """
    num_states, num_actions = entries.shape
    if holds_sparse(values):
        return _read_sparse_values(name, values, entries)
    full = tuple(num_states if axis == "S" else num_actions for axis in entries.layout)
    if values.shape == full:
        table = _states_first(values, entries.layout)
        return table[entries.state, entries.action, entries.next_state], table
    if values.shape in (entries.shape, (num_states,)):
        table = np.broadcast_to(values.reshape(num_states, -1), entries.shape)
        return table[entries.state, entries.action], table[:, :, None]

    by_transition = "be one sparse matrix per action or " * entries.is_sparse
    is_turned = values.shape == entries.shape[::-1]
    hint = "for [A, S] data use .T" if is_turned else f"[{num_states}] gives one for each state"
    raise ValueError(
        f"{name} must have shape {list(entries.shape)} or {by_transition}{list(full)}, "
        f"got {list(values.shape)}; {hint}"
    )


def _states_first(table: np.ndarray, layout: str) -> np.ndarray:
    return table if layout == "SAS" else table.swapaxes(0, 1)


def _read_sparse_values(name: str, values: Any, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
    num_states, num_actions = entries.shape
    if entries.layout == "SAS":
        raise ValueError(
            f"{name} may be sparse matrices only if transitions are too, or are [A, S, S]"
        )
    if len(values) != num_actions:
        raise ValueError(
            f"{name} must hold one matrix for each of the {num_actions} actions, got {len(values)}"
        )
    table = _by_pair(name, values, num_states)
    ends = [end(axis=1).toarray().reshape(entries.shape) for end in (table.min, table.max)]
    pairs = entries.state * num_actions + entries.action
    return table[pairs, entries.next_state] if len(pairs) else np.zeros(0), np.stack(ends, axis=2)


def _by_pair(name: str, matrices: Any, num_states: int | None = None) -> scipy.sparse.csr_array:
    """[S·A, S] in float64, with duplicates summed, columns sorted and no stored zeros."""
    values, rows, columns = [], [], []
    for action, matrix in enumerate(matrices):
        label = f"{name}[{action}]"
        matrix = matrix if scipy.sparse.issparse(matrix) else floats(label, matrix)
        if num_states is None and matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0:
            num_states = matrix.shape[0]
        if matrix.shape != (num_states, num_states):
            side = num_states or "S"
            raise ValueError(f"{label} must have shape [{side}, {side}], got {list(matrix.shape)}")
        stored = scipy.sparse.coo_array(matrix)
        values.append(floats(label, stored.data))
        rows.append(stored.row.astype(np.int64) * len(matrices) + action)
        columns.append(stored.col)
    assert num_states is not None
    table = scipy.sparse.csr_array(
        (np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))),
        shape=(num_states * len(matrices), num_states),
    )
    table.sum_duplicates()
    table.eliminate_zeros()
    return table
