"""How many of a sweep's runs fit in memory at once, from shapes alone. What cannot is refused."""

from typing import Any, NamedTuple

import jax

from wqljax.core.particles import Particles
from wqljax.core.rng import GENERATOR
from wqljax.engines import processors
from wqljax.experiments.batching import Group
from wqljax.experiments.phases import epochs_per_call
from wqljax.experiments.resources import bytes_of, free_device_memory, free_host_memory, size_text
from wqljax.mdps.spec import TaskSpec
from wqljax.tabular.plan import Plan

# As they are gathered, and once more to lay them out or to save them.
_RESULT_COPIES = 2
# Before and after a call, what it works in, and what a save copies and packs.
_STATE_COPIES = 5
# Of a call, on the host, and as they are digested.
_REPORT_COPIES = 3


class _Needs(NamedTuple):
    """The bytes of one run."""

    working: int
    results: int
    state: int
    name: str


def most_at_once(plan: Plan, wanted: int | None = None) -> int:
    """The runs that a thread or device has room for. Raises if that is below one, or `wanted`."""
    specs = dict.fromkeys(task.spec for task in plan.tasks.values())
    needs = [_needs(plan, group, spec) for spec in specs for group in plan.groups]
    # Smaller tasks and agents are padded to the largest.
    results = _RESULT_COPIES * plan.runs * max(need.results for need in needs)
    host = free_host_memory()
    if results > host:
        raise MemoryError(
            f"the results of {plan.runs:,} runs of {plan.epochs:,} epochs need about "
            f"{size_text(results)} of memory, and {size_text(host)} is free. Run fewer at a time, "
            "raise epoch_steps, or record less"
        )

    largest = max(needs)
    runs = max(len(group.positions) for group in plan.groups) * len(plan.seeds)
    width = wanted or 1
    if processors.on_cpu():
        # The threads share one memory, with the results too.
        free, sharers = host - results, min(processors.cpu_threads(), -(-runs // width))
    else:
        free, sharers = free_device_memory(), 1
    most = free // (sharers * largest.working)
    if most < width:
        fixes = ["Lower batch_width"] * (width > 1) + ["Use fewer CPU devices"] * (sharers > 1)
        raise MemoryError(
            f"{largest.name} keeps {size_text(largest.state)} for each run on this task. "
            f"{width * sharers:,} at once need about {size_text(width * sharers * largest.working)}"
            f" of memory, and {size_text(free)} is free. "
            f"{[*fixes, 'Choose a smaller agent or task'][0]}"
        )
    return most


def _needs(plan: Plan, group: Group, spec: TaskSpec) -> _Needs:
    def state_and_particles(numbers: Any) -> tuple[Any, Any]:
        agent = group.skeleton.fill(numbers)
        state = agent.init(jax.random.key(0, impl=GENERATOR), spec)
        has_posteriors = plan.posteriors and hasattr(agent, "posteriors")
        q = agent.posteriors(state) if has_posteriors else None
        return state, (q.values, q.weights) if isinstance(q, Particles) else None

    numbers = [column[0] for column in group.numbers]
    state, particles = map(bytes_of, jax.eval_shape(state_and_particles, numbers))
    pairs = spec.num_states * spec.num_actions
    # A mean and a std for each pair, beside any particles.
    final = (particles + 8 * pairs) * plan.posteriors
    # The average loss is summed in float64.
    epoch = 12 + 4 * plan.greedy_return + 16 * plan.average_loss
    epoch += 8 * len(plan.track_states) * spec.num_actions
    report = epoch + pairs * plan.greedy_return
    reports = report * epochs_per_call(report)
    working = _STATE_COPIES * state + _REPORT_COPIES * reports + 2 * final
    name = type(group.skeleton.fill(numbers)).__name__
    return _Needs(working, plan.epochs * epoch + final, state, name)
