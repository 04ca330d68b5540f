"""Planning WQL: its memory, its backup and the agent."""
