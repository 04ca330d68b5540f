"""Finite tasks: their model, sampling, exact solutions and the paper's four."""

from wqljax.mdps.tasks import chain, river_swim, six_arms, taxi

__all__ = ["chain", "river_swim", "six_arms", "taxi"]
