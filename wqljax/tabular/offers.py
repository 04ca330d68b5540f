"""[S, A] records of what each state offers, for agents that plan over states they are not in."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from wqljax.core.policies import on_offer
from wqljax.indexing import entry, with_entry
from wqljax.tabular.protocol import Transition


def with_offer(offered: Array, observation: Any, mask: Any) -> Array:
    return with_entry(offered, on_offer(mask, offered.shape[1:]), observation)


def with_next_offer(offered: Array, transition: Transition) -> Array:
    """A step that terminates says nothing of what its next state offers."""
    if transition.next_mask is None:
        return offered
    row, reached = on_offer(transition.next_mask, offered.shape[1:]), transition.next_observation
    row = jnp.where(transition.terminated, entry(offered, reached), row)
    return with_entry(offered, row, reached)
