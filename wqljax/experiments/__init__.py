"""Running experiments: one runner and one checkpoint store, which know no agents or tasks."""
