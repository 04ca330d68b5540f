"""The arithmetic of n-step transitions, for NumPy's arrays and for JAX's."""

from typing import Any, NamedTuple

# At most the memory that sampling takes for each step of a window: indices, flags and rewards.
WINDOW_STEP_BYTES = 48


class Window(NamedTuple):
    """Up to n consecutive steps, taken as one transition."""

    # The place of its last step, from 0 to n - 1.
    last: Any
    # The discounted sum of its k rewards, and γᵏ.
    reward: Any
    discount: Any


def n_step_window(rewards: Any, must_stop: Any, discount: Any) -> Window:
    """From the rewards [..., n] of consecutive steps. It ends with the first that `must_stop`.

    What comes after that step is ignored, so it may be of another episode or not yet written.
    """
    xp, n = rewards.__array_namespace__(), rewards.shape[-1]
    steps = xp.arange(n)
    last = xp.where(must_stop, steps, n - 1).min(-1)
    powers = discount ** xp.arange(n + 1, dtype=xp.float32)
    terms = xp.where(steps <= last[..., None], powers[:-1] * rewards, 0)
    return Window(last, terms.sum(-1), powers[last + 1])
