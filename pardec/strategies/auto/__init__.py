"""The default strategy: a planner that chooses drafters from measured costs, and a scheduler for each step."""
