"""Build a task from arrays, in whichever layout they make sense."""

import warnings
from typing import Any

import numpy as np

from wqljax.mdps import layouts, validation
from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp
from wqljax.mdps.naming import Names
from wqljax.names import unknown_name


class AmbiguousLayoutWarning(UserWarning):
    """Arrays were read as [S, A, S], though they also describe another task as [A, S, S]."""


def read_arrays(
    transitions: Any, rewards: Any, *, layout: Any, reward_std: Any, **settings: Any
) -> FiniteMDP:
    """As `FiniteMDP.from_arrays`. `settings` are those of `build_mdp`."""
    # Programs rely on this guess. None can rely on it for an object array, so there we ask.
    may_guess = layout is None and not layouts.holds_objects(transitions)
    transitions = layouts.as_array_or_matrices("transitions", transitions)
    rewards = layouts.as_array_or_matrices("rewards", rewards)
    stds = layouts.as_array_or_matrices("reward_std", 0 if reward_std is None else reward_std)

    readings, complaints = [], []
    for fitting in layouts.fitting_layouts(transitions, _wanted(layout)):
        try:
            entries = layouts.read_entries(transitions, fitting)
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
    if word not in layouts.LAYOUTS:
        raise ValueError(unknown_name("layout", layout, [*layouts.LAYOUTS, "auto"]))
    return word


def _joined(complaints: list[ValueError]) -> ValueError:
    """A fault's state and action depend on the layout, so each reading has its say."""
    first, last = str(complaints[0]), str(complaints[-1])
    if first == last:
        return complaints[0]
    return ValueError(f"read as [S, A, S], {first}. Read as [A, S, S], {last}")


def _build(
    entries: layouts.Entries, rewards: Any, stds: Any, *, terminal: Any, **settings: Any
) -> tuple[FiniteMDP, np.ndarray]:
    """Also returns [S, A, k] rewards that hold each pair's extremes, paid or not."""
    num_states, num_actions = entries.shape
    paid, all_rewards = layouts.read_values("rewards", rewards, entries)
    if layouts.holds_sparse(stds) or stds.ndim:
        stds, _ = layouts.read_values("reward_std", stds, entries)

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
