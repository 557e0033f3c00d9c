"""`table`: count what followed each action in each state, and plan on those counts."""
