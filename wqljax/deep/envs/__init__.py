"""Environment sources."""
