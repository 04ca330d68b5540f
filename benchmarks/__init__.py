"""Measurements that are too long or too noisy for the tests. Run them with `python -m`."""
