"""Tasks with no model as tables of plain data: {"type": "simulated", "env": {...}, ...}."""

from typing import Any

from wqljax.checks import check_choice
from wqljax.experiments.identity import differences, in_brief
from wqljax.mdps.simulated_task import SimulatedTask, simulated

TYPE = "simulated"
_OPTIONS = (
    *("name", "criterion", "discount", "horizon", "reward_range", "continuing_reward_range"),
    *("best_return", "uniform_return", "eval_episodes"),
)


def table_of(record: dict[str, Any]) -> dict[str, Any]:
    """The table of the task that results describe. Raises ValueError if none gives that task."""
    if record["discretize"] is not None or record[TYPE] == "simulators":
        raise ValueError("it runs your own code, which results do not hold")
    # It loads Flax, which other sweeps do not need.
    from wqljax.configs import environments

    options = {x: record[x] for x in _OPTIONS if record[x] is not None}
    table: dict[str, Any] = {"type": TYPE, "env": environments.table_of(record["env"])}
    # At their defaults, these two follow an edit of the environment or of reward_range.
    table |= {x: y for x, y in options.items() if x not in ("horizon", "continuing_reward_range")}
    usual = build(table)._describe()
    table |= {x: y for x, y in options.items() if usual[x] != y}
    if changes := differences(record, build(table)._describe()):
        raise ValueError(f"{table['env']['id']} now gives another task ({in_brief(changes)})")
    return table


def build(table: dict[str, Any]) -> SimulatedTask:
    from wqljax.configs import environments

    options = {name: x for name, x in table.items() if name not in ("type", "env")}
    for name in options:
        check_choice("option of a simulated task", name, _OPTIONS)
    if not isinstance(env := table.get("env"), dict):
        raise ValueError('it needs an env, such as env = { type = "gymnax", id = "Catch-bsuite" }')
    check_choice("type of env", env.get("type"), ["gymnasium_env", "gymnax"])
    made, params = environments.build(env)
    return simulated(made, env_params=params, **options)
