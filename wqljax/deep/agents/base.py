"""What the deep agents share: settings, state, the ε-greedy step and the gradient step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.checks import (
    check_choice,
    check_count,
    check_flag,
    check_index,
    check_number,
    is_traced,
)
from wqljax.core.posterior import Posterior
from wqljax.deep.draws import epsilon_greedy
from wqljax.deep.networks import MLP, MultiHead, initial_params
from wqljax.deep.spec import PROMISES, Batch, Bits, OneHot, Spec, as_array, decode, encode
from wqljax.pytrees import frozen, static
from wqljax.schedules import Linear

Optimizer = Callable[[Any], optax.GradientTransformation]

_OPTIMIZERS: dict[str, Optimizer] = {
    "adam": optax.adam,
    # As in TensorFlow 1, which the paper's authors used.
    "rmsprop": functools.partial(optax.rmsprop, decay=0.95, eps=1e-8, initial_scale=1.0),
    "sgd": optax.sgd,
}
_LARGE_ARRAY = 2**20


@frozen
class AgentState:
    """One run's networks and optimiser. `prior_params` is None but for fixed prior networks."""

    params: Any
    target_params: Any
    prior_params: Any
    optimizer_state: Any
    updates: Array
    spec: Spec = static()


@frozen
class DeepAgent:
    """The base of the deep agents. Its methods are pure, and know of no environment or loop.

    A subclass gives `network`, `posteriors_of` and `losses`, and may change `action_scores`.

    Attributes:
        torso: a `flax.linen` module from a batch of observations to a batch of features.
        head_features: the units of each head's own hidden layer; 0 makes the heads linear.
        rescale: map each feature that has two bounds onto [-1, 1] before the torso.
        optimizer: "adam", "rmsprop", "sgd", or a function from the learning rate to an optax one.
        max_grad_norm: clip the gradient's global norm to this.
        huber: use the Huber loss with this threshold in place of the squared error.
        epsilon: the chance of a random action: a number, or `wq.schedules.Linear` in the steps.
        target_period: updates between copies to the target network.
        steps_per_update: environment steps for each gradient step.
        learning_starts: steps before the first update.
        encoding: how the replay holds an observation: "raw", "binary" (a bit for each feature) or
            "one_hot" (an index). Training stops with an error if an observation does not fit it.
    """

    torso: nn.Module = static(default=MLP())
    head_features: int = static(default=0)
    rescale: bool = static(default=False)
    discount: float = 0.99
    learning_rate: float = 1e-3
    optimizer: str | Optimizer = static(default="adam")
    max_grad_norm: float | None = None
    huber: float | None = None
    epsilon: float | Linear = 0.0
    target_period: int = 100
    batch_size: int = static(default=32)
    steps_per_update: int = static(default=1)
    learning_starts: int = static(default=100)
    replay_capacity: int = static(default=100_000)
    encoding: str = static(default="raw")

    def __post_init__(self) -> None:
        if not isinstance(self.torso, nn.Module):
            raise TypeError(f"torso must be a flax.linen module, like MLP(), got {self.torso!r}")
        if isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                "optimizer must be a function of the learning rate, so that the rate can be "
                "swept: write optimizer=optax.adamw, learning_rate=1e-3"
            )
        if not callable(self.optimizer):
            check_choice("optimizer", self.optimizer, _OPTIMIZERS)
        check_flag("rescale", self.rescale)
        check_choice("encoding", self.encoding, PROMISES)
        check_number("discount", self.discount, 0, 1)
        check_number("learning_rate", self.learning_rate, 0, math.inf, "[)")
        for name in ("max_grad_norm", "huber"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, math.inf, "()")
        epsilon = self.epsilon
        for value in (epsilon.start, epsilon.end) if isinstance(epsilon, Linear) else [epsilon]:
            check_number("epsilon", value, 0, 1)
        self._check_counts(head_features=0, learning_starts=0, target_period=1)
        self._check_counts(batch_size=1, steps_per_update=1)
        # A training refuses a replay that is too large, and says how much memory it would take.
        self._check_counts(2**50, replay_capacity=1)

    def network(self, spec: Spec) -> MultiHead:
        raise NotImplementedError

    def posteriors_of(self, outputs: Array) -> Posterior:
        """The beliefs [..., actions] that the network's outputs [..., actions, heads] stand for."""
        raise NotImplementedError

    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        """Each transition's loss, as a function of the online `params`."""
        raise NotImplementedError

    def action_scores(self, key: Array, outputs: Array, episode_key: Array | None) -> Array:
        """What exploration maximises, from one observation's outputs."""
        return self.greedy_scores(outputs)

    def greedy_scores(self, outputs: Array) -> Array:
        """What evaluation maximises, from one observation's outputs."""
        return self.posteriors_of(outputs).mean

    def init(self, key: Array, spec: Spec) -> AgentState:
        params, prior_params = self._initial_params(key, spec)
        return AgentState(
            params=params,
            target_params=jax.tree.map(jnp.copy, params),
            prior_params=prior_params,
            optimizer_state=self._optimizer().init(params),
            updates=jnp.zeros((), jnp.int32),
            spec=spec,
        )

    def act(
        self,
        key: Array,
        state: AgentState,
        observation: Any,
        *,
        step: ArrayLike = 0,
        episode_key: Array | None = None,
    ) -> Array:
        """An exploring action for one observation.

        `step` counts the environment's steps, for ε. `episode_key` stays the same all through an
        episode, for an agent that follows one head.
        """
        score_key, choice_key = jax.random.split(key)
        scores = self.action_scores(score_key, self._outputs_at(state, observation), episode_key)
        epsilon = self.epsilon(step) if isinstance(self.epsilon, Linear) else self.epsilon
        return epsilon_greedy(choice_key, scores, epsilon)

    def greedy_action(
        self, key: Array, state: AgentState, observation: Any, epsilon: ArrayLike = 0.0
    ) -> Array:
        """The action that evaluation takes for one observation."""
        scores = self.greedy_scores(self._outputs_at(state, observation))
        return epsilon_greedy(key, scores, epsilon)

    def posteriors(self, state: AgentState, observation: Any) -> Posterior:
        """The Q-posteriors [actions] at one observation."""
        return self.posteriors_of(self._outputs_at(state, observation))

    def update(self, key: Array, state: AgentState, batch: Batch) -> tuple[AgentState, Array]:
        """One gradient step on a batch. Returns the new state and the loss before the step."""
        if state.spec.discrete and not isinstance(batch.observation, OneHot):
            index = jax.vmap(lambda x: encode(x, state.spec, "raw")[0])
            batch = batch._replace(
                observation=index(batch.observation), next_observation=index(batch.next_observation)
            )
        loss, gradients = jax.value_and_grad(
            lambda params: self.losses(key, params, state, batch).mean()
        )(state.params)
        changes, optimizer_state = self._optimizer().update(
            gradients, state.optimizer_state, state.params
        )
        changes = jax.tree.map(functools.partial(_held_for, gradients), changes)
        params, updates = optax.apply_updates(state.params, changes), state.updates + 1
        is_due = updates % self.target_period == 0
        new = AgentState(
            params=params,
            target_params=jax.tree.map(
                functools.partial(_copied_if, is_due), params, state.target_params
            ),
            prior_params=state.prior_params,
            optimizer_state=optimizer_state,
            updates=updates,
            spec=state.spec,
        )
        return new, loss

    def outputs(self, params: Any, state: AgentState, observations: Any) -> Array:
        """[batch, actions, heads], with the online or the target `params`."""
        if self.rescale:
            observations = state.spec.rescaled(decode(observations))
        outputs: Any = self.network(state.spec).apply({"params": params}, observations)
        return outputs

    def discounts(self, batch: Batch) -> Array:
        return jnp.where(batch.terminated, 0, self.discount)

    def _initial_params(self, key: Array, spec: Spec) -> tuple[Any, Any]:
        return initial_params(self.network(spec), key, spec.observation_shape), None

    def _outputs_at(self, state: AgentState, observation: Any) -> Array:
        if not isinstance(observation, OneHot | Bits):
            _check_observation(observation, state.spec)
            observation, _ = encode(observation, state.spec, "raw")
        if state.updates.ndim:
            raise ValueError(
                f"expected one run's state, got a stack of {list(state.updates.shape)}; pick one "
                "with jax.tree.map(lambda x: x[0], state), or use jax.vmap"
            )
        return self.outputs(state.params, state, jax.tree.map(lambda x: x[None], observation))[0]

    def _optimizer(self) -> optax.GradientTransformation:
        make = _OPTIMIZERS[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer
        if self.max_grad_norm is None:
            return make(self.learning_rate)
        return optax.chain(optax.clip_by_global_norm(self.max_grad_norm), make(self.learning_rate))

    def _check_counts(self, most: int = 2**31 - 1, **minimums: int) -> None:
        for name, minimum in minimums.items():
            if not is_traced(getattr(self, name)):
                self.__dict__[name] = check_count(name, getattr(self, name), minimum, most)


def _held_for(gradients: Any, change: Array) -> Array:
    """`change`, made to wait for every gradient.

    The backward pass reads the old weights. Unless the write must follow it, XLA copies them first.
    """
    if change.size < _LARGE_ARRAY:
        return change
    return change + 0 * sum(x.ravel()[0] for x in jax.tree.leaves(gradients) if x.size)


def _copied_if(is_due: Array, new: Array, old: Array) -> Array:
    if new.size < _LARGE_ARRAY:
        return lax.select(is_due, new, old)
    # A loop of no turns touches no memory, where `select` and `cond` pass over all of it.
    return lax.fori_loop(0, is_due.astype(jnp.int32), lambda *_: new, old)


def _check_observation(observation: Any, spec: Spec) -> None:
    expected = () if spec.discrete else spec.observation_shape
    if spec.discrete and jnp.ndim(observation) == 0:
        check_index("observation", observation, spec.observation_shape[0])
    elif (shape := as_array(observation).shape) != expected:
        raise ValueError(
            f"expected one observation of shape {list(expected)}, got {list(shape)}; "
            "use jax.vmap for several"
        )
