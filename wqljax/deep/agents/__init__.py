"""The built-in deep agents."""
