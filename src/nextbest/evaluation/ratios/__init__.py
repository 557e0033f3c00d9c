"""Importance ratios of a target policy to the behaviour policy, for each kind of action."""
