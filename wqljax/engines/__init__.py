"""Engines turn a pure function of one run into a fast function of many."""
