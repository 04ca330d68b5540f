"""Statistics, tables and plots of a results Dataset."""
