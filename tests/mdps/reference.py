"""Dense tasks and their values by plain NumPy, sharing no code with the library."""

import dataclasses

import numpy as np

import wqljax as wq


@dataclasses.dataclass
class DenseTask:
    transitions: np.ndarray
    rewards: np.ndarray
    initial: np.ndarray
    terminal: np.ndarray
    discount: float
    horizon: int | None

    def build(self):
        return wq.FiniteMDP.from_arrays(**vars(self))

    def one_step(self):
        """Expected rewards [S, A], and the chances [S, A, S] of arriving with the episode going."""
        live = self.transitions * ~self.terminal[:, None, None]
        return (live * self.rewards).sum(axis=2), live * ~self.terminal

    def chain(self, policy):
        rewards, going = self.one_step()
        return (policy * rewards).sum(axis=1), np.einsum("sa,sat->st", policy, going)

    def optimal_q(self):
        rewards, going = self.one_step()
        q, weight = rewards, 1.0
        while weight > 1e-17:
            q, weight = rewards + self.discount * (going @ q.max(axis=1)), weight * self.discount
        return q

    def policy_values(self, policy):
        """q and v."""
        paid, chain = self.chain(policy)
        v = np.linalg.solve(np.eye(len(paid)) - self.discount * chain, paid)
        rewards, going = self.one_step()
        return rewards + self.discount * (going @ v), v

    def episode_return(self, policy):
        paid, chain = self.chain(policy)
        if self.horizon is None:
            return self.initial @ np.linalg.solve(np.eye(len(paid)) - chain, paid)
        to_come = np.zeros_like(paid)
        for _ in range(self.horizon):
            to_come = paid + chain @ to_come
        return self.initial @ to_come


def dense_task(seed, states=8, actions=3, *, successors=4, terminals=1, discount=0.9, horizon=20):
    """A random task with rewards of both signs. Its last states are the terminal ones."""
    random = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        targets = random.choice(states, successors, replace=False)
        transitions[pair][targets] = random.dirichlet(np.ones(successors))
    return DenseTask(
        transitions=transitions,
        rewards=random.uniform(-1, 1, transitions.shape),
        initial=random.dirichlet(np.ones(states)),
        terminal=np.arange(states) >= states - terminals,
        discount=discount,
        horizon=horizon,
    )


def outcomes_of(mdp, state, action):
    """A pair's stored outcomes, as {(next state, reward): probability}."""
    stored, found = mdp._outcomes, {}
    for at in np.flatnonzero((stored.state == state) & (stored.action == action)):
        key = int(stored.next_state[at]), float(stored.reward[at])
        found[key] = found.get(key, 0) + stored.probability[at]
    return found
