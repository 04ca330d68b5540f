"""Kinds of task on which an agent's defaults can be tried. A seed draws one of each kind."""

from collections.abc import Callable
from typing import Any

import numpy as np

import wqljax as wq

Random = np.random.RandomState


def _built(transitions: np.ndarray, rewards: np.ndarray, **options: Any) -> wq.FiniteMDP:
    return wq.FiniteMDP.from_arrays(transitions, rewards, layout="SAS", **options)


def _garnet(*sizes: int, **options: Any) -> Callable[[Random], wq.FiniteMDP]:
    return lambda random: wq.mdps.garnet(*sizes, seed=random.randint(100, 2**31), **options)


def rooms(random: Random, count: int = 5) -> wq.FiniteMDP:
    """A hub and rooms that pay for staying. The richer ones are harder to enter."""
    chances = np.geomspace(0.8, random.uniform(0.01, 0.04), count)
    payments = np.cumprod(random.uniform(1.3, 3.5, count))
    transitions, rewards = np.zeros((count + 1, count, count + 1)), np.zeros((count + 1, count))
    transitions[1:, :, 0] = 1
    for room, door in enumerate(random.permutation(count), start=1):
        transitions[0, door, [room, 0]] = chances[room - 1], 1 - chances[room - 1]
        stay = random.randint(count)
        transitions[room, stay, [room, 0]] = 1, 0
        rewards[room, stay] = payments[room - 1]
    return _built(transitions, rewards)


def decoy(random: Random) -> wq.FiniteMDP:
    """Rooms with a terminal action that pays the top reward, so the reward range misleads."""
    transitions, rewards = rooms(random).to_arrays()
    transitions = np.pad(transitions, ((0, 1), (0, 1), (0, 1)))
    rewards = np.pad(rewards, ((0, 1), (0, 1)))
    transitions[1:-1, -1, 0] = transitions[0, -1, -1] = 1
    rewards[0, -1] = 1.5 * rewards.max()
    return _built(transitions, rewards, terminal=np.arange(len(rewards)) == len(rewards) - 1)


def _padded(mdp: wq.FiniteMDP, reward_factor: float) -> wq.FiniteMDP:
    """Add 50% more states, which are unreachable and pay that multiple of the top reward."""
    transitions, rewards = mdp.to_arrays()
    extra = mdp.num_states // 2
    transitions = np.pad(transitions, ((0, extra), (0, 0), (0, extra)))
    transitions[-extra:, :, 0] = 1
    paid = np.full((extra, mdp.num_actions), reward_factor * rewards.max())
    return _built(transitions, np.concatenate([rewards, paid]))


def river(random: Random) -> wq.FiniteMDP:
    """A river of random length and current, whose easy end pays a hundredth of the far one."""
    length, forward = random.randint(8, 16), random.uniform(0.35, 0.6)
    states = np.arange(length)
    left, right = np.maximum(states - 1, 0), np.minimum(states + 1, length - 1)
    transitions, rewards = np.zeros((length, 2, length)), np.zeros((length, 2))
    transitions[states, 0, left] = 1
    for reached, chance in ((left, 0.1), (right, forward), (states, 0.9 - forward)):
        transitions[states, 1, reached] += chance
    rewards[0, 0], rewards[-1, 1] = 0.01, 1
    return _built(transitions, rewards)


def lock(random: Random) -> wq.FiniteMDP:
    """Twelve digits of three values. A wrong one, or a slip, starts over and pays a little."""
    length, states = 12, np.arange(12)
    code = random.randint(3, size=length)
    transitions, rewards = np.zeros((length, 3, length)), np.full((length, 3), 0.02)
    transitions[:, :, 0] = 1
    transitions[states, code, 0] = 0.05
    transitions[states, code, np.minimum(states + 1, length - 1)] = 0.95
    rewards[states, code] = states == length - 1
    return _built(transitions, rewards)


def _map(random: Random, side: int, marks: dict[str, float]) -> list[str]:
    """S and G in opposite corners, with a winding free path between them."""
    cells = random.choice([*marks, "."], (side, side), p=[*marks.values(), 1 - sum(marks.values())])
    is_down = random.permutation(2 * side - 2) < side - 1
    cells[np.cumsum(is_down), np.cumsum(~is_down)] = "."
    cells[0, 0], cells[-1, -1] = "S", "G"
    return ["".join(row) for row in cells]


def lake(random: Random) -> wq.FiniteMDP:
    return wq.mdps.grid_world(_map(random, 6, {"H": 0.15}), slip=0.4)


def maze(random: Random) -> wq.FiniteMDP:
    """Every step costs, and a trap costs much."""
    rows = _map(random, 10, {"#": 0.2, "T": 0.05})
    return wq.mdps.grid_world(rows, slip=0.2, step_reward=-1, rewards={"G": 20, "T": -20})


def pasture(random: Random) -> wq.FiniteMDP:
    """Nothing terminates. Many cells pay a little, and the far corner pays most."""
    rows = _map(random, 8, {"#": 0.15, "O": 0.1})
    return wq.mdps.grid_world(rows, slip=0.1, rewards={"O": 0.3}, terminal="")


def laps(random: Random) -> wq.FiniteMDP:
    """The goal of a maze pays 1, and leads back to the start."""
    maze = wq.mdps.grid_world(_map(random, 7, {"#": 0.2}), slip=0.2, terminal="")
    transitions, rewards = maze.to_arrays()
    transitions[-1], rewards[:] = np.arange(maze.num_states) == 0, 0
    rewards[-1] = 1
    return _built(transitions, rewards)


def dense(random: Random) -> wq.FiniteMDP:
    """Any of 40 states may follow any pair, and only the state decides the reward."""
    rewards = np.tile(random.random_sample((40, 1)), 4)
    return _built(random.dirichlet(np.full(40, 0.5), (40, 4)), rewards)


def _noisy(mdp: wq.FiniteMDP, share: float) -> wq.FiniteMDP:
    """The noise's std is that share of the top reward."""
    return _built(*mdp.to_arrays(), reward_std=share * mdp.spec.reward_range[1])


def bandit(random: Random) -> wq.FiniteMDP:
    return _built(np.ones((1, 10, 1)), random.random_sample((1, 10)), reward_std=1.0)


def inventory(random: Random) -> wq.FiniteMDP:
    """Order up to five items for a shelf of twelve, and sell to a binomial demand."""
    shelf, orders, price = 12, 6, random.uniform(3, 6)
    chance = random.uniform(0.3, 0.6)
    demand = np.polynomial.polynomial.polypow([1 - chance, chance], 6)
    transitions, rewards = np.zeros((2, shelf + 1, orders, shelf + 1))
    available = np.add.outer(np.arange(shelf + 1), np.arange(orders)) <= shelf
    for stock, order in np.argwhere(available):
        for wanted, probability in enumerate(demand):
            left = max(stock + order - wanted, 0)
            transitions[stock, order, left] += probability
            sold = stock + order - left
            rewards[stock, order, left] = price * sold - order - 3 * (order > 0) - 0.3 * left
    return _built(transitions, rewards, available=available, discount=0.95)


def gambler(random: Random) -> wq.FiniteMDP:
    """Stake up to what is held, on a losing coin, to reach 16."""
    goal, heads = 16, random.uniform(0.35, 0.45)
    capital, stakes = np.arange(goal + 1), np.arange(1, goal // 2 + 1)
    available = stakes <= np.minimum(capital, goal - capital)[:, None]
    transitions, rewards = np.zeros((2, goal + 1, len(stakes), goal + 1))
    for held, bet in np.argwhere(available):
        transitions[held, bet, [held + stakes[bet], held - stakes[bet]]] = heads, 1 - heads
    rewards[:-1, :, goal] = 1
    ends = capital % goal == 0
    initial = ~ends / (goal - 1)
    return _built(
        transitions, rewards, available=available | ends[:, None], terminal=ends, initial=initial
    )


def queue(random: Random) -> wq.FiniteMDP:
    """Up to 29 jobs wait, at a cost each, for a server whose three speeds cost too."""
    lengths, arrival = np.arange(30), random.uniform(0.35, 0.45)
    transitions = np.zeros((30, 3, 30))
    for action, service in enumerate((0.2, 0.45, 0.7)):
        changes = np.convolve([1 - arrival, arrival], [service, 1 - service])
        for change, chance in enumerate(changes, start=-1):
            transitions[lengths, action, np.clip(lengths + change, 0, 29)] += chance
    return _built(transitions, -np.add.outer(lengths, [0.0, 2.0, 8.0]))


def adverts(random: Random) -> wq.FiniteMDP:
    """Show one of ten to a visitor of one of twenty kinds. A click, which is rare, pays 1."""
    clicks = random.beta(2, 20, (20, 10))
    transitions, rewards = np.zeros((2, 22, 10, 22))
    transitions[:20, :, 20], transitions[:20, :, 21], rewards[:20, :, 20] = clicks, 1 - clicks, 1
    ends = np.arange(22) >= 20
    return _built(transitions, rewards, terminal=ends, initial=~ends / 20)


def field(random: Random) -> wq.FiniteMDP:
    """Cross some 1,400 cells, at a cost for each step."""
    return wq.mdps.grid_world(_map(random, 40, {"#": 0.1}), slip=0.1, step_reward=-1, horizon=500)


def jackpot(random: Random) -> wq.FiniteMDP:
    """A Garnet in which one pair pays 1,000 once in 10,000 tries."""
    transitions, rewards = _garnet(20, 4, 3, reward_share=0.5)(random).to_arrays()
    rewards = np.repeat(rewards[:, :, None], 20, axis=2)
    lucky = (5, 0, transitions[5, 0].argmin())
    transitions[5, 0] *= 1 - 1e-4
    transitions[lucky], rewards[lucky] = 1e-4, 1_000
    return _built(transitions, rewards)


def rare_loss(random: Random) -> wq.FiniteMDP:
    """Go round a ring for 1 a step, or for 1.5 and a small chance of losing 1,000."""
    chance, states = random.uniform(0.002, 0.004), np.arange(6)
    transitions, rewards = np.zeros((2, 6, 2, 6))
    transitions[states, :, (states + 1) % 5], transitions[:, 1, 5] = (1, 1 - chance), chance
    rewards[:, 0], rewards[:, 1], rewards[:, 1, 5] = 1, 1.5, -1_000
    return _built(transitions, rewards)


FAMILIES: dict[str, Callable[[Random], wq.FiniteMDP]] = {
    "rooms": rooms,
    "ten rooms": lambda random: rooms(random, 10),
    "noisy rooms": lambda random: _noisy(rooms(random), 0.2),
    "decoy": decoy,
    "river": river,
    "lock": lock,
    "chain": lambda random: wq.mdps.chain(random.randint(6, 10), slip=random.uniform(0.05, 0.15)),
    "deep_sea(14)": lambda random: wq.mdps.deep_sea(14, seed=random.randint(100, 2**31)),
    "lake": lake,
    "maze": maze,
    "pasture": pasture,
    "laps": laps,
    "garnet(100, 4, 2)": _garnet(100, 4, 2),
    "garnet(30, 8, 6)": _garnet(30, 8, 6, reward_share=0.3),
    "garnet(60, 3, 1)": _garnet(60, 3, 1),
    "garnet, discount 0.9": _garnet(40, 4, 3, discount=0.9),
    "unreachable states": lambda random: _padded(laps(random), 0),
    "unreachable reward": lambda random: _padded(_garnet(30, 4, 3)(random), 3),
    "dense": dense,
    "noisy garnet": lambda random: _noisy(_garnet(20, 4, 3, reward_share=0.5)(random), 0.5),
    "bandit": bandit,
    "inventory": inventory,
    "gambler": gambler,
    "queue": queue,
    "adverts": adverts,
    "field": field,
    "jackpot": jackpot,
    "rare loss": rare_loss,
}
