"""The agents that WQL is compared with."""
