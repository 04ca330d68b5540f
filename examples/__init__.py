"""Code that uses wqljax from outside."""
