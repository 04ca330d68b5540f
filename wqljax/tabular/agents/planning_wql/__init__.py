"""Planning WQL: `agent` plans, `counts` is its model, and `backup` recomputes one state from it."""
