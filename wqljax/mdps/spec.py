"""What an agent may know about a task before it acts."""

import dataclasses

from wqljax.checks import check_count, check_discount, check_number, is_traced
from wqljax.pytrees import register_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A task's sizes, discount and reward bounds.

    `reward_range` bounds every reward. `continuing_reward_range` bounds the rewards of the
    transitions that do not terminate. Give it when the extreme rewards come only on termination,
    since it then tightens `value_range`.

    >>> TaskSpec(num_states=4, num_actions=2, discount=0.5, reward_range=(0, 8)).value_range
    (0.0, 16.0)
    """

    num_states: int
    num_actions: int
    discount: float
    reward_range: tuple[float, float]
    continuing_reward_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if is_traced(vars(self)):
            raise ValueError("a TaskSpec holds plain numbers: build it outside jit and vmap")
        check_discount(self.discount)
        low, high = _checked_range("reward_range", self.reward_range)
        self.__dict__.update(
            num_states=check_count("num_states", self.num_states),
            num_actions=check_count("num_actions", self.num_actions),
            discount=float(self.discount),
            reward_range=(low, high),
        )
        if self.continuing_reward_range is not None:
            inner = _checked_range("continuing_reward_range", self.continuing_reward_range)
            if inner[0] < low or inner[1] > high:
                raise ValueError(
                    f"continuing_reward_range {inner} must lie within reward_range {(low, high)}"
                )
            self.__dict__.update(continuing_reward_range=inner)

    @property
    def value_range(self) -> tuple[float, float]:
        """Bounds on every discounted value. A reward may repeat for ever, unless it terminates."""
        low, high = self.continuing_reward_range or self.reward_range
        return (
            min(low / (1 - self.discount), self.reward_range[0]),
            max(high / (1 - self.discount), self.reward_range[1]),
        )


def _checked_range(name: str, ends: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = ends
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a pair (lowest, highest), got {ends!r}") from None
    check_number(name, low)
    check_number(name, high)
    if low > high:
        raise ValueError(f"{name} must be (lowest, highest), got {ends!r}")
    return float(low), float(high)


# Every field is static, so that the numbers stay plain Python numbers inside jit.
register_fields(TaskSpec, [], [field.name for field in dataclasses.fields(TaskSpec)])
