"""The built-in tabular agents."""
