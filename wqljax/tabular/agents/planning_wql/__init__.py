"""Planning WQL."""
