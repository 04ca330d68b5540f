"""Plots of results. They never touch pyplot's global state."""
