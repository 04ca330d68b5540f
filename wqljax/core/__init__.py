"""Posteriors, the Wasserstein temporal-difference update and policies, as pure functions."""
