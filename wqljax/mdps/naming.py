"""What a task calls its states and actions."""

import collections
import difflib
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from wqljax.names import unknown_name

# A message lists no more names than this.
_MOST_LISTED = 20
# A results file can hold neither a NUL nor half of a surrogate pair.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Names(NamedTuple):
    """Words for messages. Without names, states and actions go by their numbers."""

    states: tuple[str, ...] | None = None
    actions: tuple[str, ...] | None = None

    @classmethod
    def checked(cls, states: Any, actions: Any, shape: tuple[int, int]) -> "Names":
        return cls(_checked("state", states, shape[0]), _checked("action", actions, shape[1]))

    def state(self, number: int) -> str:
        return f"state {number if self.states is None else repr(self.states[number])}"

    def action(self, number: int) -> str:
        return f"action {number if self.actions is None else repr(self.actions[number])}"

    def pair(self, state: int, action: int) -> str:
        return f"{self.state(state)}, {self.action(action)}"

    def state_number(self, name: str, role: str) -> int:
        """The state called `name`. `role` is what an error calls it."""
        if self.states is None:
            raise ValueError(f"unknown {role} {name!r}: its states have numbers, and no names")
        if name in self.states:
            return self.states.index(name)
        if len(self.states) <= _MOST_LISTED:
            raise ValueError(unknown_name(role, str(name), self.states))
        nearest = difflib.get_close_matches(name, self.states, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"unknown {role} {str(name)!r}{hint}")


def _checked(kind: str, given: Any, count: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f"{kind}_names must be a list of strings, got a {type(given).__name__}")
    names = list(given)
    if len(names) != count:
        raise ValueError(f"{kind}_names must name all {count} {kind}s, got {len(names)} names")
    for name in names:
        if not isinstance(name, str) or not name.strip() or _UNSTORABLE.search(name):
            raise ValueError(f"each of {kind}_names must be text, and not blank; got {name!r}")
    name, uses = collections.Counter(map(str, names)).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{kind}_names must all differ, but {uses} {kind}s are called {name!r}")
    return tuple(map(str, names))
