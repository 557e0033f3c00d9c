"""The behaviour policy, which made the log: one model of it for each kind of action."""
