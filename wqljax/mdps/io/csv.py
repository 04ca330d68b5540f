"""A task from a CSV file with a row for each outcome."""

import collections
import numbers
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wqljax.checks import SUM_TOLERANCE, check_number
from wqljax.mdps.io.spreadsheet import Sheet, name_key, read_sheet, readings, shown, tidy_name
from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp
from wqljax.mdps.validation import LARGEST_REWARD, Names

# Every agent keeps a table of these, however few are on offer.
MOST_PAIRS = 2_000_000

_REQUIRED = {
    "state": ("from", "from_state", "current_state"),
    "action": (),
    "next_state": ("next", "to", "to_state"),
    "probability": ("prob", "p"),
    "reward": (),
}
_OPTIONAL = {"reward_std": ("reward_sd", "reward_stdev"), "terminated": ("done",)}
# "terminal" could describe the row's state as well as its outcome, and "noise" be a variance.
_LOOKALIKES = {
    "reward_std": ("std", "sd", "std_dev", "standard_deviation", "sigma", "noise", "reward_noise"),
    "terminated": ("terminal", "is_terminal", "next_terminal", "is_done", "end", "final"),
}
# Each number column's lowest and highest value.
_RANGES = {
    "probability": (0, 1 + SUM_TOLERANCE),
    "reward": (-LARGEST_REWARD, LARGEST_REWARD),
    "reward_std": (0, LARGEST_REWARD),
}
_FLAGS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0", ""], False)
_MOST_LISTED = 8


class _Labels(NamedTuple):
    names: tuple[str, ...]
    # For each column, each row's place in `names`.
    numbers: list[np.ndarray]
    # The spellings of those that are written in more than one letter case.
    spellings: dict[int, list[str]]


def read_csv(
    path: str | os.PathLike[str],
    *,
    initial: Any,
    discount: float,
    horizon: int | None,
    name: str | None,
) -> FiniteMDP:
    file = Path(path).expanduser()
    try:
        sheet = read_sheet(read_text(file, "CSV UTF-8"), _REQUIRED, _OPTIONAL, _LOOKALIKES)
        states, actions = _labels(sheet, "state", "next_state"), _labels(sheet, "action")
        available = _pairs_with_rows(states, actions)
        values, terminated = _numbers(sheet), _flags(sheet)
        _check_sums(sheet, values["probability"], states, actions)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    _warn_of_spellings([*states.spellings.values(), *actions.spellings.values()])

    (state, next_state), (action,) = states.numbers, actions.numbers
    terminal = available.sum(axis=1) == 0
    ends = terminal[next_state] | terminated
    return build_mdp(
        Outcomes(state, action, next_state, values["probability"], values["reward"], ends),
        num_actions=len(actions.names),
        initial=_start(initial, states.names),
        terminal=terminal,
        discount=discount,
        horizon=horizon,
        name=file.stem if name is None else name,
        # With no path, so that stored runs are still recognised after the file has moved.
        origin="from_csv(...)",
        available=available,
        reward_std=values.get("reward_std"),
        state_names=states.names,
        action_names=actions.names,
    )


def _fault(sheet: Sheet, column: str, place: Any, fault: str) -> ValueError:
    """The error for the first row that has the column's cell at this place."""
    cells, places = sheet.columns[column]
    cell, row = cells[place], sheet.rows[np.argmax(places == place)]
    empty = "is empty; fill it in, or delete the row if it is a note or a total"
    what = f"{shown(cell)} {fault}" if tidy_name(cell) else empty
    return ValueError(f"row {row}: the {column} {what}")


def _labels(sheet: Sheet, *columns: str) -> _Labels:
    """Names are numbered as they first appear, and take their most common spelling."""
    numbers: dict[str, int] = {}
    uses: dict[int, dict[str, int]] = collections.defaultdict(dict)
    by_row = []
    for column in columns:
        (cells, places), by_cell = sheet.columns[column], []
        for place, count in enumerate(np.bincount(places).tolist()):
            name = tidy_name(cells[place])
            if not name or "\0" in name:
                raise _fault(sheet, column, place, "has a NUL character")
            number = numbers.setdefault(name_key(name), len(numbers))
            uses[number][name] = uses[number].get(name, 0) + count
            by_cell.append(number)
        by_row.append(np.array(by_cell)[places])
    ranked = [sorted(counts, key=counts.__getitem__, reverse=True) for counts in uses.values()]
    return _Labels(
        tuple(spellings[0] for spellings in ranked),
        by_row,
        {number: spellings for number, spellings in enumerate(ranked) if len(spellings) > 1},
    )


def _pairs_with_rows(states: _Labels, actions: _Labels) -> np.ndarray:
    shape = len(states.names), len(actions.names)
    if shape[0] * shape[1] > MOST_PAIRS:
        raise ValueError(
            f"{shape[0]:,} states and {shape[1]:,} actions make {shape[0] * shape[1]:,} pairs; "
            f"the limit is {MOST_PAIRS:,}"
        )
    available = np.zeros(shape, bool)
    available[states.numbers[0], actions.numbers[0]] = True
    return available


def _numbers(sheet: Sheet) -> dict[str, np.ndarray]:
    """The number columns. A cell such as 1,234 takes the decimal mark that the others show."""
    read = {column: _readings(sheet, column) for column in sheet.columns if column in _RANGES}
    has_commas, has_points = np.isnan(np.concatenate(list(read.values()))).any(axis=0)
    values = {}
    for column, both in read.items():
        by_point, by_comma = both.T
        cells, places = sheet.columns[column]
        if has_points == has_commas:
            for place in np.flatnonzero(np.abs(by_point - by_comma) > 0):
                # A spreadsheet with decimal commas does not put commas between its cells.
                if sheet.separator != "," or "," in cells[place] or has_commas:
                    small, large = sorted(both[place], key=abs)
                    fault = f"could be {large:.0f} or {small}; write {large:.0f} or {small:.4f}"
                    raise _fault(sheet, column, place, fault)
        likelier, other = (by_comma, by_point) if has_commas else (by_point, by_comma)
        values[column] = np.where(np.isnan(likelier), other, likelier)[places]
    return values


def _readings(sheet: Sheet, column: str) -> np.ndarray:
    """[cells, 2], with NaN for what is out of range: a probability of 1,000 can only be 1."""
    cells, (low, high) = sheet.columns[column].cells, _RANGES[column]
    empty = "0" if column == "reward_std" else ""
    both: np.ndarray = np.fromiter(
        (readings(cell or empty) for cell in cells), np.dtype((float, 2))
    )
    fits = (both >= low) & (both <= high)
    for place in np.flatnonzero(~fits.any(axis=1)):
        if np.isnan(both[place]).all():
            raise _fault(sheet, column, place, "is not a number")
        lacks_sign = column == "probability" and "%" not in cells[place]
        hint = "; a percentage needs its % sign" * lacks_sign
        raise _fault(sheet, column, place, f"is not between {low:g} and {high:.4g}{hint}")
    return np.where(fits, both, np.nan)


def _flags(sheet: Sheet) -> np.ndarray:
    if "terminated" not in sheet.columns:
        return np.zeros(len(sheet.rows), bool)
    cells, places = sheet.columns["terminated"]
    for place, cell in enumerate(cells):
        if cell.lower() not in _FLAGS:
            raise _fault(sheet, "terminated", place, "must be true, false, yes, no, 1, 0 or empty")
    return np.array([_FLAGS[cell.lower()] for cell in cells])[places]


def _check_sums(sheet: Sheet, probability: np.ndarray, states: _Labels, actions: _Labels) -> None:
    pairs = states.numbers[0] * len(actions.names) + actions.numbers[0]
    sums = np.bincount(pairs, probability)
    wrong = pairs[np.abs(sums[pairs] - 1) > SUM_TOLERANCE]
    if not wrong.size:
        return
    state, action = divmod(int(wrong[0]), len(actions.names))
    rows, total = sheet.rows[pairs == wrong[0]], sums[wrong[0]]
    spellings = states.spellings.get(state) or actions.spellings.get(action)
    hint = ""
    if total == 0:
        hint = "; an action that the state does not offer has no rows"
    elif abs(total - 1) < 0.011:
        hint = "; if they were rounded, give more digits, or fractions such as 1/3"
    elif total > 1 and spellings:
        hint = f"; {_listed(map(shown, spellings))} are one name, as letter case is ignored"
    raise ValueError(
        f"row{'s' * (len(rows) > 1)} {_listed(map(str, rows))}: the probabilities of state "
        f"{shown(states.names[state])}, action {shown(actions.names[action])} sum to {total:.7g}, "
        f"not 1{hint}"
    )


def _warn_of_spellings(spellings: list[list[str]]) -> None:
    """Their owner may have meant two things by them."""
    if spellings:
        merged = (f"{shown(other)} as {shown(name)}" for name, *rest in spellings for other in rest)
        warnings.warn(f"letter case is ignored in names: read {_listed(merged)}", stacklevel=4)


def _listed(words: Any) -> str:
    *first, last = words
    if len(first) >= _MOST_LISTED:
        first, last = first[: _MOST_LISTED - 1], f"{len(first) - _MOST_LISTED + 2:,} more"
    return f"{', '.join(first)} and {last}" if first else last


def _start(initial: Any, names: tuple[str, ...]) -> Any:
    if initial is None:
        return 0
    if isinstance(initial, str | numbers.Integral):
        initial = {initial: 1}
    if not isinstance(initial, Mapping):
        return initial
    known, probabilities = {name_key(name): name for name in names}, np.zeros(len(names))
    for given, probability in initial.items():
        check_number("an initial probability", probability, 0, 1)
        # A number is a name too: the file's own numbering need not be ours.
        name = known.get(name_key(str(given)), str(given))
        probabilities[Names(names).state_number(name, "initial state")] += probability
    return probabilities


# MERGED: The text of a task's file.

MOST_BYTES = 64 * 10**6


def read_text(file: Path, save_as: str) -> str:
    """`save_as` is what the program that wrote it would call the right format."""
    with file.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"the file is larger than the limit of {MOST_BYTES // 10**6} MB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(f"row {line} is not UTF-8 text; save the file as {save_as}") from None
