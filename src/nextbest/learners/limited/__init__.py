"""Learning and judging under costs and limits. A limit is a price on each action."""
