"""Read the arrays that describe a task, dense or sparse, as a list of possible transitions."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from wqljax.mdps.validation import check_rewards, dense_model, floats


class Entries(NamedTuple):
    """The non-zero transition probabilities, sorted by state, action and next state."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray


def read_model(transitions: Any, rewards: Any) -> tuple[Entries, np.ndarray]:
    """Also returns [S, A, k] rewards that hold each pair's extremes, paid or not."""
    if scipy.sparse.issparse(transitions):
        raise ValueError(
            "sparse transitions must be a list of one [S, S] matrix per action, got one matrix "
            f"of shape {list(transitions.shape)}"
        )
    if scipy.sparse.issparse(rewards):
        # Whatever else it is may be too large to make dense.
        raise ValueError(
            "sparse rewards must be a list of one [S, S] matrix per action, got one matrix of "
            f"shape {list(rewards.shape)}; for [S, A] rewards use .toarray()"
        )
    if _holds_sparse(transitions):
        return _read_sparse(transitions, rewards)
    if _holds_sparse(rewards):
        raise ValueError("rewards may be sparse matrices only if transitions are too")
    transitions, rewards = dense_model(transitions, rewards)
    state, action, next_state = where = np.nonzero(transitions)
    return Entries(state, action, next_state, transitions[where], rewards[where]), rewards


def _holds_sparse(values: Any) -> bool:
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    is_list = is_objects or isinstance(values, list | tuple)
    return is_list and any(map(scipy.sparse.issparse, values))


def _read_sparse(transitions: Any, rewards: Any) -> tuple[Entries, np.ndarray]:
    chances = _by_pair("transitions", transitions)
    shape = (chances.shape[1], len(transitions))
    pairs = np.repeat(np.arange(chances.shape[0]), np.diff(chances.indptr))
    next_state = chances.indices.astype(np.int64)
    if _holds_sparse(rewards):
        if len(rewards) != shape[1]:
            raise ValueError(
                f"rewards must hold one matrix for each of the {shape[1]} actions, "
                f"got {len(rewards)}"
            )
        table = _by_pair("rewards", rewards, shape[0])
        ends = [end(axis=1).toarray().reshape(shape) for end in (table.min, table.max)]
        extremes = np.stack(ends, axis=2)
        paid = table[pairs, next_state] if len(pairs) else np.zeros(0)
    else:
        table = floats("rewards", rewards)
        if table.shape != shape:
            raise ValueError(
                f"with sparse transitions, rewards must have shape {list(shape)} or be one sparse "
                f"matrix per action, got {list(table.shape)}"
            )
        extremes, paid = table[:, :, None], table.ravel()[pairs]
    check_rewards(extremes)
    state, action = np.divmod(pairs, shape[1])
    return Entries(state, action, next_state, chances.data, paid), extremes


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
