"""The options of every rule, their checks and their names."""
