"""Whole games with raw scores, on emulators of their own."""

import math
from collections.abc import Callable

import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.atari import compiled
from wqljax.deep.envs.atari import Game, Use, generator, open_emulators
from wqljax.deep.policy import Policy, check_fits, is_sound
from wqljax.experiments.runner import fixed_numerics

# From stacks [emulators, 4, 84, 84] to actions.
Player = Callable[[np.ndarray], np.ndarray]

EPISODES, EPSILON = 10, 0.05
_MOST_EMULATORS = 32


def evaluate(
    policy: Policy, game: Game, *, episodes: int = EPISODES, epsilon: float = EPSILON, seed: int = 0
) -> np.ndarray:
    """The raw scores of whole games that training has not seen."""
    episodes = check_count("episodes", episodes, 1, 2**16)
    random = checked_generator(policy, game, epsilon, seed)
    if not is_sound(policy.state):
        return np.full(episodes, np.nan)
    with fixed_numerics():
        player = greedy_player(policy.agent, policy.state, epsilon, random)
        return play(game, player, random, episodes)


def checked_generator(policy: Policy, game: Game, epsilon: float, seed: int) -> np.random.Generator:
    """The random numbers for playing a trained policy, once the arguments have passed."""
    check_game(game)
    check_fits(policy, game.spec, game.name)
    check_number("epsilon", epsilon, 0, 1)
    return generator(int(policy.seed), Use.AFTERWARDS, check_count("seed", seed, 0, 2**32 - 1))


def check_game(game: object) -> None:
    if not isinstance(game, Game):
        raise TypeError(
            f"expected a game, such as wq.deep.atari.Game('Enduro-v5'), got {game!r:.80}"
        )


def greedy_player(
    agent: DeepAgent, state: AgentState, epsilon: float, random: np.random.Generator
) -> Player:
    def player(stacks: np.ndarray) -> np.ndarray:
        seeds = random.integers(2**32, size=len(stacks), dtype=np.uint32)
        return np.asarray(compiled.exploit(agent, state, seeds, stacks, float(epsilon)))

    return player


def uniform_player(game: Game, random: np.random.Generator) -> Player:
    actions = game.spec.num_actions
    return lambda stacks: random.integers(actions, size=len(stacks))


def play(
    game: Game,
    player: Player,
    random: np.random.Generator,
    episodes: int,
    steps: int = 0,
    on_step: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """The scores of at least `episodes` games, and of more until `steps` steps are played.

    Each emulator has its share of both, and finishes the game that it is in. Taking the first
    games to end would favour the short ones.
    """
    count = math.ceil(episodes / math.ceil(episodes / _MOST_EMULATORS))
    games_left = (episodes + np.arange(count)) // count
    scores, running, is_playing, played = [], np.zeros(count), np.ones(count, bool), 0
    with open_emulators(game, count, random) as emulators:
        stacks, _ = emulators.reset()
        while is_playing.any():
            emulators.send(player(stacks))
            step = emulators.receive()
            stacks, played = step.observation, played + count
            running += step.reward
            counted = step.ended & is_playing
            scores += running[counted].tolist()
            running[step.ended] = 0
            games_left -= counted
            is_playing &= ~(counted & (games_left <= 0) & (played >= steps))
            on_step()
    return np.array(scores)
