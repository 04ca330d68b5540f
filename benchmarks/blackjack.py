"""Tabular agents on Gymnasium's Blackjack-v1, whose greedy policies are then evaluated exactly.

    python -m benchmarks.blackjack

The agents only step the environment. Each one's hyperparameters are chosen on a JAX simulator of
the same rules, which is a thousand times faster. Its results come from Gymnasium, with other seeds.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import wqljax as wq

# The deck is infinite. An ace is 1, and the picture cards are 10.
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
STICK, HIT = 0, 1
# A first step size of 1 replaces WQL's prior by one terminal reward, with no uncertainty left.
AGENTS: dict[str, Any] = {
    "Planning WQL": (wq.PlanningWQL(), {}),
    "WQL, step size 1 / (n + offset)": (
        wq.WQL(q_min=-1, q_max=1, step_size=wq.schedules.Polynomial(power=1)),
        {"q_max": [1, 2, 3], "step_size.offset": [1, 3, 10, 30]},
    ),
    "WQL, step size n^-power": (wq.WQL(), {"step_size_power": [0.2, 0.5, 1]}),
    "Q-learning": (wq.QLearning(), {"epsilon": [0.1, 0.3, 1], "step_size_power": [0.2, 0.7, 1]}),
}
TUNING_SEEDS = 16

# From the observation (sum, dealer's card, usable ace) to the probability of a hit.
Policy = Callable[[tuple[int, int, int]], float]


def total(hard_sum: int, has_ace: bool) -> int:
    """One ace counts as 11 if the hand can afford it."""
    return hard_sum + 10 if has_ace and hard_sum <= 11 else hard_sum


@functools.cache
def dealer_scores(hard_sum: int, has_ace: bool) -> np.ndarray:
    """The probability of each final score, where 0 is a bust. The dealer draws to 17."""
    if (score := total(hard_sum, has_ace)) >= 17:
        return np.eye(22)[score if score <= 21 else 0]
    return np.sum([p * dealer_scores(hard_sum + x, has_ace or x == 1) for x, p in CARDS.items()], 0)


@functools.cache
def value_of_sticking(score: int, shown: int, is_natural: bool) -> float:
    if is_natural:
        # With sab=True, an ace and a ten win, unless the dealer has them too.
        return 1 - {1: CARDS[10], 10: CARDS[1]}.get(shown, 0)
    return float(dealer_scores(shown, shown == 1) @ np.sign(score - np.arange(22)))


def policy_value(policy: Policy | None) -> float:
    """The expected return of a hand. Without a policy, that of the optimal one."""

    @functools.cache
    def value(hard_sum: int, has_ace: bool, shown: int, is_natural: bool = False) -> float:
        if (score := total(hard_sum, has_ace)) > 21:
            return -1
        stick = value_of_sticking(score, shown, is_natural)
        hit = sum(p * value(hard_sum + x, has_ace or x == 1, shown) for x, p in CARDS.items())
        if policy is None:
            return max(stick, hit)
        chance = policy((score, shown, int(score != hard_sum)))
        return (1 - chance) * stick + chance * hit

    return sum(
        p * q * r * value(first + second, 1 in (first, second), shown, {first, second} == {1, 10})
        for first, p in CARDS.items()
        for second, q in CARDS.items()
        for shown, r in CARDS.items()
    )


class Blackjack:
    """The same game in JAX. A state is (hard sum, has an ace, cards held, dealer's card)."""

    num_states, num_actions = (32, 11, 2), 2

    def reset(self, key: Any) -> Any:
        first, second, shown = self._cards(key, 3)
        state = first + second, (first == 1) | (second == 1), jnp.int32(2), shown
        return state, (self._total(*state[:2]), shown, self._total(*state[:2]) > state[0])

    def step(self, key: Any, state: Any, action: Any) -> Any:
        hard_sum, has_ace, size, shown = state
        # The dealer never needs more than 12 cards.
        card, *drawn = self._cards(key, 13)
        is_hit, dealer = action == HIT, (shown, shown == 1)
        hard_sum, has_ace = hard_sum + is_hit * card, has_ace | (is_hit & (card == 1))
        for own in drawn:
            own = own * (self._total(*dealer) < 17)
            dealer = dealer[0] + own, dealer[1] | (own == 1)
        score, other = self._total(hard_sum, has_ace), self._total(*dealer)
        outcome = jnp.sign(score - jnp.where(other > 21, 0, other))
        has_dealer_natural = (shown + drawn[0] == 11) & (shown * drawn[0] == 10)
        outcome = jnp.where((size == 2) & (score == 21) & ~has_dealer_natural, 1, outcome)
        reward = jnp.where(is_hit, -1 * (score > 21), outcome)
        state = hard_sum, has_ace, size + is_hit, shown
        return state, (score, shown, score > hard_sum), reward, ~is_hit | (score > 21)

    def _cards(self, key: Any, count: int) -> Any:
        return jnp.minimum(jax.random.bits(key, (count,)) % 13 + 1, 10).astype(jnp.int32)

    def _total(self, hard_sum: Any, has_ace: Any) -> Any:
        return hard_sum + 10 * (has_ace & (hard_sum <= 11))


def greedy_values(task: Any, results: xr.Dataset) -> xr.DataArray:
    """For each run, the exact value of its final greedy policy, which breaks ties at random."""

    def value(q: np.ndarray) -> float:
        chances = (1 + np.sign(q[:, HIT] - q[:, STICK])) / 2
        return policy_value(lambda observation: float(chances[task.state_index(observation)]))

    return xr.apply_ufunc(
        value, results.q_mean, input_core_dims=[["state", "action"]], vectorize=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    settings: dict[str, Any] = {"discount": 1, "reward_range": (-1, 1)}
    task, quick = (wq.mdps.simulated(x, **settings) for x in ("Blackjack-v1", Blackjack()))
    run = functools.partial(wq.sweep, steps=options.steps, posteriors=True)
    fresh = range(TUNING_SEEDS, TUNING_SEEDS + options.seeds)

    print(f"The optimum is {policy_value(None):.4f}. After {options.steps:,} steps:\n")
    print("| agent | chosen | mean value | worst seed | best seed | mean return while learning |")
    print("|---|---|---|---|---|---|")
    for name, (agent, grid) in AGENTS.items():
        chosen = {}
        if grid:
            tuning = greedy_values(quick, run(agent, quick, grid=grid, seeds=TUNING_SEEDS))
            means = tuning.mean("seed")
            chosen = {str(x): means[x][at].item() for x, at in means.argmax(...).items()}
        results = run(agent, task, settings=[chosen], seeds=fresh)
        values = greedy_values(task, results)
        figures = values.mean(), values.min(), values.max(), results.online_return.mean()
        cells = [", ".join(f"{x}={y}" for x, y in chosen.items()) or "the defaults"]
        print("|", " | ".join([name, *cells, *(f"{x:.4f}" for x in map(float, figures))]), "|")


if __name__ == "__main__":
    main()
