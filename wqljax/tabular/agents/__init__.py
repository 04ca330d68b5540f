"""The built-in tabular agents. Start with `wql`, which is the paper's algorithm."""
