"""Tabular agents, the loop that runs any of them, and `sweep`."""
