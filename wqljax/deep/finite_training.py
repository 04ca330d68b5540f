"""A training on `FiniteMDP`s. Their models give it the exact measures that a sweep has."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax

from wqljax.checks import check_count, check_number
from wqljax.core.particles import Particles
from wqljax.core.rng import GENERATOR, step_keys
from wqljax.core.sums import as_float64
from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.device_loop import Loop, Run
from wqljax.deep.device_training import DeviceJob, DeviceTraining
from wqljax.deep.envs.finite import FiniteTask
from wqljax.experiments.archives import Arrays, unflatten
from wqljax.experiments.batching import Skeleton
from wqljax.experiments.experiment import RunOptions
from wqljax.experiments.identity import describe
from wqljax.experiments.runner import MetricsBuffer, Outcome
from wqljax.mdps.coordinates import coordinates
from wqljax.mdps.returns import policy_returns
from wqljax.mdps.scoring import calibration

# Unless the user chooses the states, the posteriors of this many are recorded after each epoch.
_TRACKED_STATES = 100
# A torso may expand each state into a one-hot vector. This many of their entries exist at once.
_ONE_HOT_ENTRIES = 2**22
_PAIR, _TRACKED = ("state", "action"), ("tracked_state", "action")
_VARIABLES = {
    "greedy_return": (("epoch",), "exact return of the greedy policy at the epoch's end"),
    "mean_reward": (("epoch",), "mean reward per step in the epoch"),
    "regret": (("epoch",), "sum over the epoch's steps of v*(s) - q*(s, a), or of gain - reward"),
    "calibration": (("epoch",), "share of the reachable pairs with q* in the posterior's interval"),
    "q_mean": (_PAIR, "mean of the final Q-posterior"),
    "q_std": (_PAIR, "standard deviation of the final Q-posterior"),
    "q_particles": ((*_PAIR, "particle"), "particles of the final Q-posterior"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FiniteLoop(Loop):
    """It plays no evaluation episodes. The host evaluates its greedy actions exactly."""

    task: FiniteTask
    records_greedy_actions: bool
    calibration: float | None

    def advance(
        self, tracked: Any, agent: DeepAgent, run: Run, epoch: Array, warm_up: int | None = None
    ) -> tuple[Run, dict[str, Array]]:
        envs = run.actors.env_state
        envs = envs._replace(totals=jax.tree.map(jnp.zeros_like, envs.totals))
        run = run._replace(actors=run.actors._replace(env_state=envs))
        run, metrics = super().advance(tracked, agent, run, epoch, warm_up)
        metrics["_totals"] = jnp.stack([x.stacked() for x in run.actors.env_state.totals])
        states = self.task.mdp.num_states
        if self.records_greedy_actions:
            greedy = functools.partial(self._greedy_action, agent, run.agent)
            metrics["_greedy_actions"] = _at_every_state(greedy, states)
        if self.calibration is not None:
            q = _at_every_state(functools.partial(agent.posteriors, run.agent), states)
            optimal = jnp.asarray(self.task.values.reachable_values())
            metrics["calibration"] = calibration(q, optimal, self.calibration)
        return run, metrics

    def _greedy_action(self, agent: DeepAgent, learned: AgentState, state: Array) -> Array:
        key = step_keys(jax.random.key(0, impl=GENERATOR), state)
        mask = self.task.instance(key).simulator.mask(state)
        return trainer.act_greedily(agent, learned, 0.0, key, state, mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FiniteJob(DeviceJob):
    @functools.cached_property
    def loop(self) -> Loop:
        fields = self.loop_fields()
        fields["eval_episodes"] = 0
        return FiniteLoop(
            **fields,
            records_greedy_actions=bool(self.training.eval_episodes),
            calibration=self.training.calibration,
        )

    def curves(self, metrics: Arrays) -> Arrays:
        mdp, steps = self.task.mdp, self.epoch_steps
        regret, rewards, errors = as_float64(metrics.pop("_totals")).sum(-1).T
        metrics["mean_reward"] = (rewards + errors) / steps
        if mdp.criterion == "average":
            regret = steps * (self.task.values.best_return - metrics["mean_reward"])
        metrics["regret"] = regret.astype(np.float32)
        if "_greedy_actions" in metrics:
            greedy = metrics.pop("_greedy_actions")[..., None] == np.arange(mdp.num_actions)
            uniform = mdp.available / mdp.available.sum(axis=1, keepdims=True)
            chance = self.training.eval_epsilon
            metrics["greedy_return"] = policy_returns(mdp, (1 - chance) * greedy + chance * uniform)
        return metrics

    def final_posteriors(self, finals: Arrays) -> Arrays:
        """From the final networks, a run at a time."""

        def of_run(run: int) -> Arrays:
            state = unflatten({name: x[run] for name, x in finals.items()}, self.agent_shapes)
            numbers = [column[0] for column in self.inputs(np.array([run]))[0]]
            return jax.device_get(_estimates(self.group.skeleton, numbers, state))

        each = list(map(of_run, range(self.runs)))
        return {name: np.stack([x[name] for x in each]) for name in each[0]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FiniteTraining(DeviceTraining):
    job_class = FiniteJob
    variables = DeviceTraining.variables | _VARIABLES

    tasks: dict[str, FiniteTask]

    def checked(self) -> Self:
        if any(best is not None for best in self.best_returns):
            raise ValueError("a FiniteMDP's best return is computed exactly; leave best_return out")
        discounts = sorted({float(variant.discount) for variant in self.variants})
        for mdp in (task.mdp for task in self.tasks.values()):
            if mdp.criterion == "average" and 1 in discounts:
                raise ValueError(
                    f"{mdp.name} never ends under criterion='average', so the agent's discount "
                    "must be below 1"
                )
            if self.calibration is not None and mdp.criterion != "discounted":
                raise ValueError(
                    f"calibration compares discounted values with q*, and the criterion of "
                    f"{mdp.name} is {mdp.criterion!r}"
                )
        if self.calibration is not None:
            check_number("calibration", self.calibration, 0, 1, "()")
        training = super().checked()
        for task in self.tasks.values():
            for message in (*task.values.warnings(), *_warnings(task, discounts)):
                warnings.warn(message, stacklevel=4)
        return training

    def checked_tracked(self) -> tuple[int | str, ...] | None:
        """States by number or by name."""
        if self.tracked is None:
            return None
        is_list = isinstance(self.tracked, Iterable) and not isinstance(self.tracked, str)
        if not is_list or not (states := list(self.tracked)):
            raise TypeError(
                "on a FiniteMDP, track_observations must be a list of states, like [0], got "
                f"{self.tracked!r:.80}"
            )
        last = min(task.mdp.num_states for task in self.tasks.values()) - 1
        checked = (
            str(x) if isinstance(x, str) else check_count("a tracked state", x, 0, last)
            for x in states
        )
        return tuple(dict.fromkeys(checked))

    def tracked_in(self, task: Any) -> np.ndarray:
        if self.tracked is None:
            return np.arange(min(task.mdp.num_states, _TRACKED_STATES), dtype=np.int32)
        number, role = task.mdp._names.state_number, f"state in {task.name}:"
        return np.array([number(x, role) if isinstance(x, str) else x for x in self.tracked], "i4")

    def describe_tasks(self) -> dict[str, Any]:
        """As in a sweep, so that their results can be merged."""
        return {label: json.loads(task.record) for label, task in self.tasks.items()}

    def describe_options(self) -> dict[str, Any]:
        added = {} if self.calibration is None else {"calibration": float(self.calibration)}
        return super().describe_options() | added

    @property
    def task_options(self) -> dict[str, Any]:
        """By digest, what else `wq.rerun` needs."""
        mdps = [task.mdp for task in self.tasks.values() if task.mdp._options]
        return {mdp._describe()["sha256"]: describe(mdp._options) for mdp in mdps}

    def run(self, options: RunOptions) -> tuple[Any, xr.Dataset]:
        states, results = super().run(options)
        if states is None:
            warnings.warn(
                "the results lack q_mean and the other final posteriors, because the checkpoint "
                "has taken some runs further. The tracked posteriors are complete",
                stacklevel=4,
            )
        return states, results

    def uniform_return(self, task: Any) -> float:
        return task.values.uniform_return

    def outputs(self, buffer: MetricsBuffer, outcome: Outcome) -> Arrays:
        job: Any = buffer.job
        arrays, legal = super().outputs(buffer, outcome), job.task.mdp.available
        if not outcome.has_later_finals:
            arrays |= job.final_posteriors(buffer.finals)
        # A network's value for an illegal action was never trained.
        for prefix, rows in (("q", legal), ("tracked", legal[self.tracked_in(job.task)])):
            for name in arrays.keys() & {f"{prefix}_{x}" for x in ("mean", "std", "particles")}:
                is_legal = rows[..., None] if name.endswith("particles") else rows
                arrays[name] = np.where(is_legal, arrays[name], np.nan)
        return arrays

    def task_variables(self, uniform: list[float]) -> dict[str, Any]:
        tasks = list(self.tasks.values())
        best = [task.values.best_return for task in tasks]
        optimal = [x.values.optimal_values(tuple(range(x.mdp.num_states))) for x in tasks]
        tracked = [q[self.tracked_in(task)] for q, task in zip(optimal, tasks, strict=True)]
        return {
            "uniform_return": ("task", uniform, {"long_name": "uniform policy's return"}),
            "best_return": ("task", best, {"long_name": "optimal policy's return"}),
            "q_star": (("task", *_PAIR), _padded(optimal), {"long_name": "exact q*"}),
            "tracked_q_star": (("task", *_TRACKED), _padded(tracked), {"long_name": "exact q*"}),
        }

    def annotated(self, results: xr.Dataset) -> xr.Dataset:
        tasks = list(self.tasks.values())
        states = [task.mdp.state_names for task in tasks]
        actions = [task.mdp.action_names for task in tasks]
        coords: dict[str, Any] = {}
        for dim, names in (("state", states), ("action", actions), ("tracked_state", states)):
            asked_for: Any = range(results.sizes[dim])
            numbers = [asked_for] * len(tasks)
            if dim == "tracked_state" and self.tracked:
                asked_for, numbers = self.tracked, [self.tracked_in(x).tolist() for x in tasks]
            coords |= coordinates(dim, names, numbers, asked_for)
        criteria = [task.mdp.criterion for task in tasks]
        if set(criteria) != {"discounted"}:
            coords["criterion"] = ("task", criteria) if "task" in results.dims else criteria[0]
        if options := self.task_options:
            results.attrs["task_options"] = json.dumps(options)
        return results.assign_coords(coords)


def _warnings(task: FiniteTask, discounts: list[float]) -> Iterator[str]:
    """Why the agents' values need not approach q*."""
    mdp = task.mdp
    others = ", ".join(f"{x:g}" for x in discounts if np.float32(x) != np.float32(mdp.discount))
    if mdp.criterion == "discounted" and others:
        yield (
            f"the agent's discount is {others} and that of {mdp.name} is {mdp.discount:g}. q*, "
            "regret and the best return use the task's, so the agent's values need not approach "
            f"q*. Give the agent discount={mdp.discount!r}, or use mdp.replace(discount=...)"
        )
    if mdp.criterion == "finite_horizon":
        growth = ", and at discount 1 they may grow without bound" * (1 in discounts)
        yield (
            f"a deep agent sees the state of {mdp.name} but not the step, and bootstraps at the "
            f"time limit. So its values need not approach the finite-horizon q*{growth}. Regret "
            "and scores are exact"
        )


def _at_every_state(function: Callable[[Array], Any], states: int) -> Any:
    at_once = min(states, max(1, _ONE_HOT_ENTRIES // states))
    return lax.map(function, jnp.arange(states), batch_size=at_once)


@functools.partial(jax.jit, static_argnums=0)
def _estimates(skeleton: Skeleton, numbers: Any, state: AgentState) -> dict[str, Array]:
    posteriors = functools.partial(skeleton.fill(numbers).posteriors, state)
    q = _at_every_state(posteriors, *state.spec.observation_shape)
    particles = {"q_particles": q.values} if isinstance(q, Particles) else {}
    return {"q_mean": q.mean, "q_std": q.std} | particles


def _padded(tables: list[np.ndarray]) -> np.ndarray:
    """Stack each task's table, with NaN beyond a smaller one."""
    stacked = np.full((len(tables), *np.max([x.shape for x in tables], axis=0)), np.nan)
    for row, table in zip(stacked, tables, strict=True):
        row[: len(table), : table.shape[1]] = table
    return stacked
