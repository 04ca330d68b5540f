"""Posteriors, barycenters, the WTD update and the three policies, as pure functions."""
