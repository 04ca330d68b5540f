"""The type of a posterior of either family, and checks of arguments of that type."""

from typing import TypeVar

from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles

Posterior = Gaussian | Particles
AnyPosterior = TypeVar("AnyPosterior", bound=Posterior)


def check_same_family(p: Posterior, q: Posterior) -> None:
    if type(p) is not type(q) or not isinstance(p, Posterior):
        raise TypeError(
            "expected two Gaussian or two Particles posteriors, "
            f"got {type(p).__name__} and {type(q).__name__}"
        )


def check_posterior(q: Posterior) -> None:
    if not isinstance(q, Posterior):
        is_list = type(q) in (list, tuple)
        hint = ": stack them in one object, along its leading axis" if is_list else ""
        raise TypeError(f"expected Gaussian or Particles posteriors, got {type(q).__name__}{hint}")


def check_one_state(q: Posterior) -> None:
    """Raise unless `q` holds one posterior for each action of a single state."""
    check_posterior(q)
    if len(q.shape) != 1:
        raise ValueError(
            f"expected one state's posteriors, of shape [actions], got shape {list(q.shape)}; "
            "use jax.vmap for several states"
        )
    if q.shape == (0,):
        raise ValueError("expected at least one action, got none")
