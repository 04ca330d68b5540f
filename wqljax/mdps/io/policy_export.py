"""Write a policy as a CSV file that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.solver import Solution, evaluate_policy

_HEADER = ("state", "action", "probability", "value")
# Where a formula could begin: at the start of a name, or after a character that a spreadsheet
# may take for a separator.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s\"]{0,99}[-=+@－＝＋＠])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def export_policy(mdp: FiniteMDP, policy: Any, path: str | os.PathLike[str]) -> Path:
    """Write each state's action and exact discounted value under `policy`, and return the path.

    A name that a spreadsheet would run as a formula gets a ' before it.

    Args:
        mdp: the task.
        policy: a `Solution`, [S] actions, or [S, A] probabilities.
        path: the file to write. An earlier export is replaced, but any other file is refused.
    """
    file = check_policy_file(path)
    solution = evaluate_policy(mdp, policy.policy if isinstance(policy, Solution) else policy)
    states = list(map(_as_text, mdp.state_names or map(str, range(mdp.num_states))))
    actions = list(map(_as_text, mdp.action_names or map(str, range(mdp.num_actions))))

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADER)
    for state, probabilities in enumerate(solution.policy):
        if mdp.terminal[state]:
            writer.writerow([states[state], "", "", 0])
            continue
        for action in np.flatnonzero(probabilities):
            numbers = (f"{x + 0.0:.15g}" for x in (probabilities[action], solution.v[state]))
            writer.writerow([states[state], actions[action], *numbers])
    file.parent.mkdir(parents=True, exist_ok=True)
    # Without the byte-order mark, Excel garbles accents.
    file.write_bytes(text.getvalue().encode("utf-8-sig"))
    return file


def check_policy_file(path: str | os.PathLike[str]) -> Path:
    """Return the path, or raise if writing to it would overwrite anything but an earlier export."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; name a file, such as {file / 'policy.csv'}")
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as stream:
            header = stream.readline(100).removeprefix(codecs.BOM_UTF8).strip()
        if header != ",".join(_HEADER).encode():
            raise FileExistsError(f"{file} is not an exported policy; choose another file")
    return file


def _as_text(name: str) -> str:
    return name if _NEGATIVE_NUMBER.fullmatch(name) else _FORMULA.sub("'", name)
