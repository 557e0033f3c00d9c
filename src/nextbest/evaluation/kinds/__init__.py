"""For each kind of action: what a target policy does there, and its importance ratios."""
