"""An agent again, from the JSON that a checkpoint holds of it."""

from typing import Any

from wqljax.deep.agents.baselines import BootstrappedDQN, DoubleDQN
from wqljax.deep.agents.pdqn import PDQN, GaussianDQN
from wqljax.deep.networks import MLP, MinAtar, Nature
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.experiments.identity import describe, differences
from wqljax.schedules import Linear

# Only these are ever built from a file.
_BUILT_IN: dict[str, Any] = {
    f"wqljax.{kind.__name__}": kind
    for kind in (PDQN, GaussianDQN, DoubleDQN, BootstrappedDQN, MLP, MinAtar, Nature, Linear)
}
# A policy can do without these, so a user's own code in them need not be at hand.
_ONLY_FOR_LEARNING = ("optimizer", "regularizer")


def rebuild(record: Any, like: Any) -> Any:
    """What `record` describes. `like` supplies the user's own classes, but not their settings."""
    if isinstance(record, list) and not any(isinstance(item, dict) for item in record):
        return tuple(rebuild(item, None) for item in record)
    if not isinstance(record, dict | list):
        return record
    recorded = record.get("settings", {}) if isinstance(record, dict) else {}
    settings = {name: x for name, x in recorded.items() if name not in _ONLY_FOR_LEARNING}
    kind = record.get("type") if isinstance(record, dict) else None
    if kind in _BUILT_IN:
        return _BUILT_IN[kind](
            **{name: rebuild(x, getattr(like, name, None)) for name, x in settings.items()}
        )
    if like is None:
        raise ValueError(
            f"this policy uses {kind or 'code'}, which is not part of wqljax; in Python, pass "
            "the agent that was trained: load_policy(folder, like=agent)"
        )
    changes = {
        name: rebuild(settings[name], own)
        for name, own in settings_of(like).items()
        if name in settings and _outline(describe(own)) != _outline(settings[name])
    }
    rebuilt = with_settings(like, changes)
    if found := differences(_outline(record), _outline(describe(rebuilt)), type(like).__name__):
        raise ValueError(f"`like` is not the agent that this run trained: {found[0]}")
    return rebuilt


def _outline(record: Any) -> Any:
    """Less the digests and the modules' names, since the code may have moved out of a script."""
    if isinstance(record, list):
        return list(map(_outline, record))
    if not isinstance(record, dict):
        return record
    left_out = ("source_sha256", *_ONLY_FOR_LEARNING)
    kept = {name: _outline(x) for name, x in record.items() if name not in left_out}
    return kept | ({"type": str(record["type"]).rpartition(".")[2]} if "type" in record else {})
